"""Whether the shards on an engine's ranks are the tensors that were sent: fused, split, copied, padded or turned."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tim_plugin.guard.weights.splits import (
    FILLS,
    MOST_PARTS,
    Matrix,
    Split,
    divisors,
    even_splits,
    expected_moments,
    expected_totals,
)
from tim_plugin.guard.weights.sums import MODULUS, Array


class Outcome(enum.IntEnum):
    """The members are ordered from worst to best."""

    UNKNOWN = 0  # the sizes fit no layout
    DIFFERS = 1
    REORDERED = 2  # the same values, in other places
    EQUAL = 3


class EmptyRanks(enum.Enum):
    """Says whether half of the ranks may hold nothing but padding.

    Their sums are those of a copy that was never loaded.
    """

    NEVER = enum.auto()
    POSSIBLE = enum.auto()
    EXPECTED = enum.auto()


class LayoutRules(NamedTuple):
    """What is known of how an engine lays a tensor out."""

    empty_ranks: EmptyRanks = EmptyRanks.NEVER
    # Whether it pads with zeros only, so that other values are an error even where the sizes differ.
    pads_with_zeros: bool = False
    # Whether its kernel takes the up projection ahead of the gate.
    is_up_first: bool = False


class Comparison(NamedTuple):
    outcome: Outcome
    # For each shard and each matrix of the stack, whether it is not as this layout would have it.
    wrong: NDArray[np.bool_]
    # Whether that is known only of groups of matrices.
    is_by_group: bool = False


def compare(parts: Sequence[Matrix], shards: Sequence[Matrix], rules: LayoutRules) -> Comparison:
    """Compares them under the layout that fits best."""
    if rules.is_up_first:
        parts = _up_first(parts)
    if len(parts) == 1 and all(_is_copy(shard, parts[0]) for shard in shards):  # most tensors, at a tenth of the cost
        return _uniform(Outcome.EQUAL, shards)
    whole = _as_one(parts, shards, rules)
    if whole.outcome == Outcome.EQUAL:
        return whole
    by_copy = _as_copies(parts, shards, rules)
    if by_copy and (by_copy.outcome > Outcome.DIFFERS or rules.empty_ranks == EmptyRanks.NEVER):
        return by_copy
    if whole.outcome == Outcome.REORDERED and not by_copy:
        return whole
    if not _are_traded(parts, shards) and has_same_values(parts, shards).all():
        return _uniform(Outcome.REORDERED, shards)
    return by_copy or whole


def misplaced(parts: Sequence[Matrix], shards: Sequence[Matrix], rules: LayoutRules) -> NDArray[np.bool_] | None:
    """Returns `Comparison.wrong` under an even split that fits some matrices of the stack, other than zeros, and not
    all.
    """
    if rules.is_up_first:
        parts = _up_first(parts)
    held = _totals(shards)
    found = []
    for pieces, split, _ in _candidates(parts, shards):
        wrong = held != expected_totals(pieces, split, len(shards))
        if wrong.any() and (held.any(0) & ~wrong.any(0)).any():
            found.append(wrong)
    return min(found, key=np.sum, default=None)


def has_same_values(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> NDArray[np.bool_]:
    """Returns, for each matrix of the stack, whether all ranks together hold whole copies of each part, and padding."""
    held = _totals(shards).sum(0)
    room = sum(shard.size for shard in shards)
    best = np.zeros(len(held), bool)
    for copies in _numbers_of_copies(len(parts), len(shards)):
        padding = room - sum(count * part.size for count, part in zip(copies, parts, strict=True))
        if padding < 0:
            continue
        excess = (held - sum(count * part.sums.total for count, part in zip(copies, parts, strict=True))) % MODULUS
        for fill in FILLS if padding else FILLS[:1]:
            best = max(best, excess == fill * padding * shards[0].multiplicity % MODULUS, key=np.sum)
    return best


def _numbers_of_copies(parts: int, ranks: int) -> Iterator[tuple[int, ...]]:
    """The first parts have one number and the rest another, as queries have beside keys and values."""
    yield from ((count,) * parts for count in divisors(ranks))
    for fewer, more in itertools.combinations(divisors(ranks), 2):
        for first in range(1, min(parts, MOST_PARTS)):
            yield (fewer,) * first + (more,) * (parts - first)


def _up_first(parts: Sequence[Matrix]) -> Sequence[Matrix]:
    halves = parts[0].halves() if len(parts) == 1 else None
    return (halves or parts)[::-1]


def _is_copy(shard: Matrix, part: Matrix) -> bool:
    is_alike = shard.shape == part.shape and shard.sums.moments.tolist() == part.sums.moments.tolist()
    return is_alike and shard.sums.total.tolist() == part.sums.total.tolist()


def _totals(matrices: Sequence[Matrix]) -> Array:
    return np.stack([matrix.sums.total for matrix in matrices])


def _uniform(outcome: Outcome, shards: Sequence[Matrix]) -> Comparison:
    return Comparison(outcome, np.full((len(shards), len(shards[0].sums.rows)), outcome != Outcome.EQUAL))


def _rank(comparison: Comparison) -> tuple[Outcome, int]:
    return comparison.outcome, -int(comparison.wrong.sum())


def _as_one(parts: Sequence[Matrix], shards: Sequence[Matrix], rules: LayoutRules) -> Comparison:
    """Compares with one layout for all ranks."""
    best = _uniform(Outcome.UNKNOWN, shards)
    by_split = (_as_split(*candidate) for candidate in _candidates(parts, shards))
    for comparison in itertools.chain(by_split, _end_to_end(parts, shards, rules)):
        if comparison.outcome == Outcome.EQUAL:
            return comparison
        best = max(best, comparison, key=_rank)
    return best


def _as_copies(parts: Sequence[Matrix], shards: Sequence[Matrix], rules: LayoutRules) -> Comparison | None:
    """Compares with the ranks as several copies of one layout, each judged by itself.

    None unless one of them is right.
    """
    contents = [(shard.shape, shard.sums.total.tobytes(), shard.sums.moments.tobytes()) for shard in shards]
    sent = sum(part.size for part in parts)
    is_whole: dict[object, bool] = {}
    judged: dict[object, Comparison] = {}
    found = []
    for copies in _deals(len(shards)):
        if any(sum(shards[rank].size for rank in ranks) < sent for ranks in copies):
            continue
        keys = [tuple(contents[rank] for rank in ranks) for ranks in copies]
        for key, ranks in zip(keys, copies, strict=True):
            if key not in is_whole:
                is_whole[key] = bool(has_same_values(parts, [shards[rank] for rank in ranks]).all())
        if not any(is_whole[key] for key in keys):
            continue
        wrong = _uniform(Outcome.EQUAL, shards).wrong
        outcomes = []
        for key, ranks in zip(keys, copies, strict=True):
            if key not in judged:
                judged[key] = _as_one(parts, [shards[rank] for rank in ranks], rules)
            wrong[ranks] = judged[key].wrong
            outcomes.append(judged[key].outcome)
        if min(outcomes) == Outcome.EQUAL:
            return Comparison(Outcome.EQUAL, wrong)
        if max(outcomes) == Outcome.EQUAL:
            found.append(Comparison(max(min(outcomes), Outcome.DIFFERS), wrong))
    return max(found, key=_rank, default=None)


def _deals(ranks: int) -> Iterator[list[list[int]]]:
    """Yields the ranks of each copy. A run of neighbours holds the same, and the whole repeats after a period."""
    for period in divisors(ranks):
        for run in divisors(period):
            if period // run < ranks and (run == 1 or run < period):
                firsts = [start + offset for start in range(0, ranks, period) for offset in range(run)]
                yield [list(range(first, first + period, run)) for first in firsts]


def _candidates(
    parts: Sequence[Matrix], shards: Sequence[Matrix]
) -> list[tuple[Sequence[Matrix], Split, Sequence[Matrix]]]:
    """Returns each even split, with what it splits and into what.

    Shards count as turned only if they do not fit upright.
    """
    upright = _splits_into(parts, shards)
    if any(not split.padding for _, split, _ in upright):
        return upright
    return upright + _splits_into(parts, [shard.turned() for shard in shards])


def _splits_into(
    parts: Sequence[Matrix], shards: Sequence[Matrix]
) -> list[tuple[Sequence[Matrix], Split, Sequence[Matrix]]]:
    found = [(parts, split, shards) for split in even_splits(parts, shards)]
    if len(parts) == 1 and (halves := parts[0].halves()):
        found += [(halves, split, shards) for split in even_splits(halves, shards) if len(set(split.counts)) == 1]
    return sorted(found, key=lambda candidate: candidate[1].padding)


def _as_split(parts: Sequence[Matrix], split: Split, shards: Sequence[Matrix]) -> Comparison:
    held = _totals(shards)
    excess = (held - expected_totals(parts, split, len(shards))) % MODULUS
    fills = [fill * shards[0].multiplicity % MODULUS for fill in (FILLS if split.padding else FILLS[:1])]
    by_fill = excess != np.array([fill * split.padding % MODULUS for fill in fills])[:, None, None]
    best = by_fill.sum((1, 2)).argmin()
    wrong = by_fill[best]
    if not wrong.any():
        moments = np.sum([shard.sums.moments for shard in shards], 0)
        options = expected_moments(parts, split, shards, fills[best])
        return max((_ordered(moments, expected, shards) for expected in options), key=_rank)
    if not split.padding:
        return Comparison(Outcome.DIFFERS, wrong)
    # Any shard has room for some padded split, so only sums that agree speak for one.
    if (excess == excess[0]).all() and (held != held[0]).any():  # an unknown padding, the same on each rank
        return _uniform(Outcome.REORDERED, shards)
    if (~wrong & (held != 0)).any() and split.period == len(shards) == max(split.counts):
        return Comparison(Outcome.DIFFERS, wrong)
    return _uniform(Outcome.UNKNOWN, shards)


def _are_traded(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> bool:
    """Returns whether they are the shards of an even split, on the wrong ranks."""
    held = _totals(shards)
    options = [expected_totals(pieces, split, len(shards)) for pieces, split, _ in _candidates(parts, shards)]
    if any((held == expected).all() for expected in options):
        return False
    return any((np.sort(held, 0) == np.sort(expected, 0)).all() for expected in options)


def _end_to_end(parts: Sequence[Matrix], shards: Sequence[Matrix], rules: LayoutRules) -> Iterator[Comparison]:
    """This is for uneven shards, zeros at the end, and more ranks than the parts' blocks can tell apart."""
    sent = sum(part.size for part in parts)
    room = sum(shard.size for shard in shards)
    held = _totals(shards)
    wrong = (held.sum(0) - _totals(parts).sum(0)) % MODULUS != 0
    if room < sent:
        return
    if wrong.any():
        if room == sent or rules.pads_with_zeros:
            starts = np.cumsum([0, *(shard.size for shard in shards[:-1])])
            is_used = held.any(1) | (starts < sent) | (rules.empty_ranks != EmptyRanks.EXPECTED)
            yield Comparison(Outcome.DIFFERS, np.outer(is_used, wrong))
        return
    is_half_empty = room > sent and 2 * (~held.any(1)).sum() >= len(shards)
    if (is_half_empty and rules.empty_ranks != EmptyRanks.EXPECTED) or _are_traded(parts, shards):
        return
    yield _uniform(Outcome.REORDERED, shards)
    expected = _joined(parts, 0)
    if all(shard.shape[1] >= parts[0].shape[1] for shard in shards):
        yield _ordered(_joined(shards, 0), expected, shards)
        if all(len(shard.segments) == shard.sums.segments.shape[1] == len(shards[0].segments) for shard in shards):
            yield _ordered(_interleaved(parts, shards), expected, shards)
    yield _ordered(_joined(shards, 1), expected, shards)


def _joined(matrices: Sequence[Matrix], axis: int) -> Array:
    moments = np.zeros_like(matrices[0].sums.moments)
    start = 0
    for matrix in matrices:
        moments += matrix.sums.moments
        moments[:, axis] += start * matrix.sums.total
        start += matrix.shape[axis]
    return moments


def _interleaved(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> Array:
    """Returns the moments of the whole, if each of its segments is split over the ranks, with any padding at its
    end.
    """
    count = len(shards[0].segments)
    heights = [height for part in parts for height in part.segments]
    if len(heights) != count:
        heights = [sum(shard.segments[index] for shard in shards) for index in range(count)]
    moments = np.sum([shard.sums.moments for shard in shards], 0)
    for index in range(count):
        top = sum(heights[:index])
        for shard in shards:
            moments[:, 0] += (top - sum(shard.segments[:index])) * shard.sums.segments[:, index]
            top += shard.segments[index]
    return moments


def _ordered(held: Array, expected: Array, shards: Sequence[Matrix]) -> Comparison:
    wrong = np.any((held - expected) % MODULUS, axis=1)
    return Comparison(Outcome.REORDERED if wrong.any() else Outcome.EQUAL, np.tile(wrong, (len(shards), 1)))
