"""Checks that the tokens to be trained on are the ones the engine sampled, in the context it had."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class EngineCall(NamedTuple):
    """One request to the engine and its answer. A rollout that is resumed makes one for each part."""

    prompt_ids: list[int]
    sampled_ids: list[int]
    weight_version: int | None


@dataclass(frozen=True)
class Audit:
    """`problem` is None when every trained token is accounted for. `versions` holds (start, end, weight version)."""

    problem: str | None
    versions: list[tuple[int, int, int]]


def audit(token_ids: list[int], mask: Sequence[int], calls: Sequence[EngineCall]) -> Audit:
    """Match a trajectory to the calls made for it. Truncating it passes, and so does any edit the engine saw."""
    untraced = bytearray(map(bool, mask))
    versions, agreements = [], []
    for call in calls:
        seen = call.prompt_ids + call.sampled_ids
        start, end = len(call.prompt_ids), _common_length(token_ids, seen)
        agreements.append((end, seen))
        if any(untraced[start:end]):
            untraced[start:end] = bytes(end - start)
            if call.weight_version is not None:
                versions.append((start, end, call.weight_version))

    first = untraced.find(1)
    if first < 0:
        return Audit(None, sorted(versions))
    index, seen = max(agreements, key=lambda agreement: agreement[0], default=(0, []))
    if index > first:
        problem = f"token {first} is trained on, but the engine was given it and did not sample it"
    else:
        engine = f"id {seen[index]}" if index < len(seen) else "stopped"
        problem = f"at index {index} the trainer has id {token_ids[index]}, where the engine had {engine}"
    turn = sum(start <= first for start in turn_starts(mask))
    return Audit(f"turn {turn}: {problem}", sorted(versions))


def turn_starts(mask: Sequence[int]) -> list[int]:
    """The index at which each run of sampled tokens starts."""
    return [index for index, sampled in enumerate(mask) if sampled and (index == 0 or not mask[index - 1])]


def _common_length(left: list[int], right: list[int]) -> int:
    length = min(len(left), len(right))
    if left[:length] == right[:length]:
        return length
    return next(index for index in range(length) if left[index] != right[index])
