"""Text to token ids and back."""

import copy
import re
import secrets
from collections.abc import Collection, Sequence

from tim_plugin.hf.types import Tokenizer

# Text is encoded separately on either side of this. No client can know it.
BREAK = f"@{secrets.token_hex(8)}@"
# From this many characters on, encoding has to let other threads run, which only the wrapper does.
_LONG_TEXT = 10_000
# Text is counted in blocks of this many characters. A cut between two adds fewer tokens than the slack.
_BLOCK = 1 << 15
_SLACK = 16


class Codec:
    """`reserved` are the tokens that only the template and the model may write. `marker` finds any added token."""

    def __init__(self, tokenizer: Tokenizer, reserved: Collection[str]) -> None:
        self.tokenizer = tokenizer
        self.size = len(tokenizer)
        # transformers' wrapper takes longer than the encoding of a message. A copy has no truncation set by others.
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        added = tokenizer.added_tokens_decoder
        self.added = {token.content: index for index, token in added.items() if token.content.strip()}
        self.reserved = _any_of(reserved)
        self.marker = _any_of(self.added)
        # SentencePiece puts a space before the start of a text, but not after a special token.
        self._anchor = next(
            (token.content for token in added.values() if token.content in reserved and not token.rstrip), ""
        )

    def escape(self, text: str) -> str:
        """Escapes text so that a special token spelled out in it is encoded as ordinary text."""
        return self.reserved.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def encode(self, text: str, starts_prompt: bool = False) -> tuple[int, ...]:
        ids: list[int] = []
        for index, part in enumerate(text.split(BREAK) if text else ()):
            anchor = "" if starts_prompt and index == 0 else self._anchor
            if self._backend and len(part) < _LONG_TEXT:
                encoded = self._backend.encode(anchor + part, add_special_tokens=False).ids
            else:
                encoded = self.tokenizer.encode(anchor + part, add_special_tokens=False, verbose=False)
            ids += encoded[bool(anchor) :]
        return tuple(ids)

    def encode_alone(self, text: str) -> tuple[int, ...]:
        """Returns a whole prompt, with any token that the tokenizer starts one with, unless the text has it."""
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return tuple(self.tokenizer.encode(text, add_special_tokens=not has_start, verbose=False))

    def exceeds(self, text: str, tokens: int) -> bool:
        """Returns whether `text` is sure to take more than `tokens`. It reads no further than it has to."""
        if len(text) <= max(tokens, _BLOCK):
            return False
        start = 0
        while start < len(text) and tokens >= 0:
            end = start + _BLOCK
            if (split := text.find(BREAK, end - len(BREAK), end + len(BREAK))) >= 0:
                end = split
            tokens -= len(self.encode(text[start:end])) - _SLACK
            start = end
        return tokens < 0

    def decode(self, ids: Sequence[int]) -> str:
        if self._backend:
            return self._backend.decode(ids, skip_special_tokens=False)
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def shared_items(left: Sequence[object], right: Sequence[object]) -> int:
    """Returns the length of their common start."""
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, (a, b) in pairs if a is not b and a != b), min(len(left), len(right)))


def common_start(left: str, right: str) -> str:
    return left[: shared_items(left, right)]
