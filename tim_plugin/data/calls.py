"""The engine calls made for one rollout, with the routes and sampling sets that came back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tim_plugin.data.routes import as_routes
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.token_chain import TokenChain
from tim_plugin.data.top_log_probs import TopLogProbs
from tim_plugin.errors import TimError

# An agent's next turn continues one of its latest calls, even where it runs several conversations at once.
_RECENT_CALLS = 8


class EngineCall:
    """One request to the engine and its answer. A rollout that is resumed makes one for each part.

    `sets` and `top` have an entry for each sampled token. What it has in common with an `earlier` call is held once.
    """

    def __init__(
        self,
        prompt_ids: Sequence[int],
        sampled_ids: Sequence[int],
        weight_version: int | None,
        sets: SamplingSets | None = None,
        top: TopLogProbs | None = None,
        earlier: Sequence["EngineCall"] = (),
    ) -> None:
        recent = [call.tokens for call in earlier[-_RECENT_CALLS:]]
        self.tokens: TokenChain = TokenChain([*prompt_ids, *sampled_ids], recent)
        self.prompt_length = len(prompt_ids)
        self.sampled_length = len(sampled_ids)
        self.weight_version = weight_version
        self.sets = sets
        self.top = top
        self._route_parts: tuple[Tensor, ...] = ()

    def keep_routes(self, routes: object, earlier: list["EngineCall"]) -> None:
        """Store the engine's routes, which start at the first prompt token.

        Where this call continues an earlier one, the engine has routed those tokens again, perhaps under new weights.
        Their log-probs came from the first routes, so those are kept, and shared to save memory.
        """
        if routes is None or not self.sampled_length:
            return
        given = routes
        routes = as_routes(given, "the engine's routes")
        tokens = len(self.tokens)
        prompt = self.tokens.whole()[: self.prompt_length]
        if routes.dim() != 3 or not tokens - 1 <= len(routes) <= tokens:
            raise TimError(f"the engine returned routes shaped {list(routes.shape)} for {tokens} tokens")
        shared = 0
        source = self
        for call in reversed(earlier):
            length = call.tokens.common_length(prompt) if call._route_parts else 0
            if length > max(shared, call.prompt_length):
                shared = length
                source = call
                # Short of that, it may be a discarded attempt that only began alike.
                if length == len(call.tokens):
                    break
        parts = _head(source._route_parts, shared)
        # After an edit, as when reasoning is dropped, it still starts like the last call.
        if last := next((call for call in reversed(earlier) if call._route_parts), None):
            parts = _extended(parts, _head(last._route_parts, last.tokens.common_length(prompt)), routes)
        own = routes[sum(map(len, parts)) : tokens - 1]
        if parts or routes is given:  # so as to hold on neither to the shared rows nor to the engine's tensor
            own = own.clone()
        self._route_parts = (*parts, own)

    def routes(self) -> Tensor | None:
        """Returns a row for each token but the last, which was never fed back. The caller must not change them."""
        if len(self._route_parts) == 1:
            return self._route_parts[0]
        return torch.cat(self._route_parts) if self._route_parts else None


def _head(parts: Sequence[Tensor], rows: int) -> list[Tensor]:
    head = []
    for part in parts:
        if rows > 0:
            head.append(part if rows >= len(part) else part[:rows])  # each view is a new object
        rows -= len(part)
    return head


def _extended(parts: list[Tensor], other: list[Tensor], routes: Tensor) -> list[Tensor]:
    """Returns `parts`, and after their end the rows of `other` for as long as they are the same as those of
    `routes`.
    """
    done = sum(map(len, parts))
    start = 0
    parts = list(parts)
    for part in other:
        rest = part if done <= start else part[done - start :]
        start += len(part)
        if len(rest):
            if not rest.equal(routes[done:start]):
                break
            parts.append(rest)
            done = start
    return parts
