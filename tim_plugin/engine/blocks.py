"""Hands out the blocks of the KV cache. Running requests with a common prefix share its full blocks."""

from collections import Counter

from tim_plugin.engine.request import Request

BLOCK = 16  # tokens

# The block before, and this one's tokens. Whoever holds a block holds those before it, so a key cannot go stale.
_Key = tuple[int, ...]


class Blocks:
    """Numbered from 1: padding writes to block 0. A block that nobody holds is forgotten, so none can go stale."""

    def __init__(self, capacity: int, share_prefixes: bool = True) -> None:
        self.capacity = capacity
        self.share_prefixes = share_prefixes
        self.highest = 0
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._by_key: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def admit(self, request: Request) -> bool:
        """Give a request the blocks that it can share, if the rest of its tokens so far would fit."""
        shared: list[int] = []
        # The last token has to run, for its logits.
        while (len(shared) + 1) * BLOCK < request.length:
            block = self._by_key.get(_key(request, shared, len(shared)))
            if block is None:
                break
            shared.append(block)
        if _blocks_for(request.length) - len(shared) > self.available:
            return False
        self._holders.update(shared)
        request.blocks = shared
        request.cached = len(shared) * BLOCK
        return True

    def extend(self, request: Request, tokens: int) -> bool:
        """Make room for a request's first `tokens` tokens, which this step then computes.

        They can be shared at once, since each layer stores a step's keys before any query reads them.
        """
        needed = _blocks_for(tokens) - len(request.blocks)
        if needed > self.available:
            return False
        for _ in range(needed):
            if not self._free:
                self.highest += 1
                self._free.append(self.highest)
            request.blocks.append(self._free.pop())
            self._holders[request.blocks[-1]] = 1
        for index in range(request.cached // BLOCK, tokens // BLOCK) if self.share_prefixes else ():
            key = _key(request, request.blocks, index)
            block = request.blocks[index]
            if self._by_key.setdefault(key, block) == block:
                self._keys[block] = key
        request.cached = tokens
        return True

    def release(self, request: Request) -> None:
        for block in request.blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._free.append(block)
                if block in self._keys:
                    del self._by_key[self._keys.pop(block)]
        request.blocks = []
        request.cached = 0


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def _key(request: Request, blocks: list[int], index: int) -> _Key:
    return (blocks[index - 1] if index else 0, *request.ids(index * BLOCK, (index + 1) * BLOCK))
