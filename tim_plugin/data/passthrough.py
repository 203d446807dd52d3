"""Checks that the tokens to be trained on are the ones the engine sampled, in the context it had."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tim_plugin.data.calls import EngineCall


@dataclass(frozen=True)
class Audit:
    """What became of one trajectory.

    Attributes:
        problem: None when every trained token is accounted for.
        versions: (start, end, weight version) for each sampled part.
        fault: why it cannot be trained on even with the token check off.
        reencoding_differs: whether encoding its text again would give other ids.
        sources: (start, end, call) for each sampled part.
    """

    problem: str | None
    versions: list[tuple[int, int, int]]
    fault: str | None = None
    reencoding_differs: bool = False
    sources: list[tuple[int, int, EngineCall]] = field(default_factory=list, compare=False)

    def routes(self) -> Tensor | None:
        """The routes with which the tokens up to the last sampled one were generated."""
        _, end, call = self.sources[-1]
        routes = call.routes()
        return None if routes is None else routes[: end - 1]

    def sampling_sets(self, length: int) -> list[list[int]]:
        """The kept ids for each token; none where it was not sampled, or everything was kept."""
        sets: list[list[int]] = [[]] * length
        for start, end, call in self.sources:
            if call.sets:
                sets[start:end] = call.sets[: end - start]
        return sets


def audit(token_ids: list[int], mask: Sequence[int], calls: Sequence[EngineCall]) -> Audit:
    """Match a trajectory to the calls made for it. Truncating it passes, and so does any edit the engine saw."""
    untraced = bytearray(map(bool, mask))
    agreements = [(call.common_length(token_ids), call) for call in calls]
    sources = []
    # Longest first, so that an abandoned attempt which began alike is not taken for the source.
    for end, call in sorted(agreements, key=lambda agreement: -agreement[0]):
        start = len(call.prompt_ids)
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
        seen = call.prompt_ids + call.sampled_ids
        engine = f"id {seen[index]}" if index < len(seen) else "stopped"
        problem = f"at index {index} the trainer has id {token_ids[index]}, where the engine had {engine}"
    turn = sum(start <= first for start in turn_starts(mask))
    return Audit(f"turn {turn}: {problem}", versions, sources=sources)


def reencoding_differs(tokenizer: Any, token_ids: list[int]) -> bool:
    """Whether a trainer that was handed these tokens as text would get other ids."""
    text = tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False) != token_ids


def turn_starts(mask: Sequence[int]) -> list[int]:
    """The index at which each run of sampled tokens starts."""
    return [index for index, sampled in enumerate(mask) if sampled and (index == 0 or not mask[index - 1])]
