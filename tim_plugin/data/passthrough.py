"""Checks that the tokens to be trained on are the ones the engine sampled, in the context it had."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from tim_plugin.data.calls import EngineCall
from tim_plugin.data.image_check import ImageDifference, RowImages
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.top_log_probs import TopLogProbs
from tim_plugin.errors import TimError


@dataclass(frozen=True)
class Audit:
    """What became of one trajectory.

    Attributes:
        problem: None when every trained token is accounted for.
        versions: (start, end, weight version) for each sampled part.
        fault: why it cannot be trained on even with the token check off.
        reencoding_differs: whether encoding its text again would give other ids.
        fallback: why a feature that `auto` chose was left out for it.
        is_checked: whether its engine calls were seen.
        has_log_probs: false if the agent loop gave none, and NaN stands in for them.
        sources: (start, end, call) for each sampled part.
        images: None if it has none.
    """

    problem: str | None
    versions: list[tuple[int, int, int]]
    fault: str | None = None
    reencoding_differs: bool = False
    fallback: str | None = None
    is_checked: bool = True
    has_log_probs: bool = True
    sources: list[tuple[int, int, EngineCall]] = field(default_factory=list, compare=False)
    images: RowImages | None = None

    def without_pixels(self) -> "Audit":
        """This is for a row that has reached the trainer with no processed image."""
        if not self.images or not self.images.digests or self.images.difference:
            return self
        lost = ImageDifference("missing_image", "trainer", "the batch has lost the images that the agent loop gave it")
        return replace(self, images=replace(self.images, difference=lost))

    def routes(self) -> Tensor | None:
        """Returns the routes with which the tokens up to the last sampled one were generated."""
        _, end, call = self.sources[-1]
        routes = call.routes()
        return None if routes is None else routes[: end - 1]

    def sampling_sets(self, length: int) -> SamplingSets:
        """Returns the kept ids for each token; none where it was not sampled, or everything was kept."""
        return SamplingSets.cat(self._column("sets", SamplingSets.whole, length, "sampling sets"))

    def top_log_probs(self, length: int) -> TopLogProbs:
        return TopLogProbs.cat(self._column("top", TopLogProbs.none, length, "top log-probs"))

    def _column(self, name: str, empty: Callable[[int], Any], length: int, what: str) -> list[Any]:
        """Returns the parts of what the calls recorded, and nothing between them."""
        parts = []
        done = 0
        for start, end, call in sorted(self.sources, key=lambda source: source[0]):
            recorded = getattr(call, name)
            if recorded is None or len(recorded) != call.sampled_length:
                raise TimError(f"the engine returned {len(recorded or ())} {what} for {call.sampled_length} tokens")
            parts += [empty(max(start - done, 0)), recorded[max(done - start, 0) : end - start]]
            done = max(done, end)
        return [*parts, empty(length - done)]


def audit(token_ids: list[int], mask: Sequence[int], calls: Sequence[EngineCall]) -> Audit:
    """Match a trajectory to the calls made for it. Truncating it passes, and so does any edit the engine saw."""
    untraced = bytearray(map(bool, mask))
    ids = np.asarray(token_ids)
    agreements = [(call.tokens.common_length(ids), call) for call in calls]
    sources = []
    # Longest first, so that an abandoned attempt which began alike is not taken for the source.
    for end, call in sorted(agreements, key=lambda agreement: -agreement[0]):
        start = call.prompt_length
        if any(untraced[start:end]):
            untraced[start:end] = bytes(end - start)
            sources.append((start, end, call))
    sources.reverse()
    versions = [(start, end, call.weight_version) for start, end, call in sources if call.weight_version is not None]

    first = untraced.find(1)
    if first < 0:
        return Audit(None, versions, sources=sources)
    index, call = max(agreements, key=lambda agreement: agreement[0])
    if index > first:
        problem = f"token {first} is trained on, but the engine was given it and did not sample it"
    else:
        seen = call.tokens.whole()
        engine = f"id {seen[index]}" if index < len(seen) else "stopped"
        problem = f"at index {index} the trainer has id {token_ids[index]}, where the engine had {engine}"
    turn = sum(start <= first for start in turn_starts(mask))
    return Audit(f"turn {turn}: {problem}", versions, sources=sources)


def reencoding_differs(tokenizer: Any, token_ids: list[int]) -> bool:
    """Returns whether a trainer that was handed these tokens as text would get other ids."""
    text = tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False) != token_ids


def turn_starts(mask: Sequence[int]) -> list[int]:
    """Returns the index at which each run of sampled tokens starts."""
    return [index for index, sampled in enumerate(mask) if sampled and (index == 0 or not mask[index - 1])]
