"""Whether the shards on an engine's ranks are the tensors that were sent: fused, split, copied, padded or turned."""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tim_plugin.guard.weights.sums import MODULUS, Array, Sums

Shape = tuple[int, int]
# The axis, the number of pieces of each part, and after how many ranks the whole repeats.
_Split = tuple[int, tuple[int, ...], int]
# No engine fuses more projections than this, and the ways to split them grow exponentially.
_MOST_PARTS = 6


class Matrix(NamedTuple):
    shape: Shape
    sums: Sums
    segments: tuple[int, ...]

    def turned(self) -> "Matrix":
        return Matrix(self.shape[::-1], self.sums.turned(), self.shape[1:])


class Outcome(enum.IntEnum):
    """From worst to best."""

    UNKNOWN = 0  # the sizes fit no layout
    DIFFERS = 1
    REORDERED = 2  # the same values, in other places
    EQUAL = 3


class Comparison(NamedTuple):
    outcome: Outcome
    # For each shard and each matrix of the stack, whether it is not as this layout would have it.
    wrong: np.ndarray
    # Whether that is known only of runs of matrices.
    is_by_pool: bool = False


def compare(parts: Sequence[Matrix], shards: Sequence[Matrix], is_padded: bool) -> Comparison:
    """Under the layout that fits best. If it `is_padded`, other values are an error even where sizes differ."""
    if len(parts) == 1 and all(_is_copy(shard, parts[0]) for shard in shards):  # most tensors, at a tenth of the cost
        return Comparison(Outcome.EQUAL, np.zeros((len(shards), len(parts[0].sums.rows)), bool))
    best = Comparison(Outcome.UNKNOWN, np.ones((len(shards), len(shards[0].sums.rows)), bool))
    for each in _comparisons(parts, shards, is_padded):
        if each.outcome == Outcome.EQUAL:
            return each
        best = max(best, each, key=lambda it: (it.outcome, -it.wrong.sum()))
    return best


def misplaced(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> np.ndarray | None:
    """`Comparison.wrong` under an even split that fits some matrices of the stack, other than zeros, and not all."""
    held, found = np.stack([shard.sums.total for shard in shards]), []
    parts, splits = _oriented(parts, shards)
    for split in splits:
        wrong = held != _expected(parts, len(shards), *split)[0]
        if wrong.any() and (held.any(0) & ~wrong.any(0)).any():
            found.append(wrong)
    return min(found, key=np.sum, default=None)


def _is_copy(shard: Matrix, part: Matrix) -> bool:
    ours, theirs = part.sums, shard.sums
    is_alike = shard.shape == part.shape and theirs.moments.tolist() == ours.moments.tolist()
    return is_alike and theirs.total.tolist() == ours.total.tolist()


def _comparisons(parts: Sequence[Matrix], shards: Sequence[Matrix], is_padded: bool) -> Iterator[Comparison]:
    parts, splits = _oriented(parts, shards)
    held, is_shuffled = np.stack([shard.sums.total for shard in shards]), False
    for axis, counts, period in splits:
        totals, moments = _expected(parts, len(shards), axis, counts, period)
        if (wrong := held != totals).any():
            is_shuffled |= (np.sort(held, 0) == np.sort(totals, 0)).all()
            yield Comparison(Outcome.DIFFERS, wrong)
        else:
            yield _ordered(sum(shard.sums.moments for shard in shards), moments, len(shards))
    # Otherwise a copy that was left at zero would pass for padding, and shards that trade ranks for a new layout.
    if not is_shuffled and (is_padded or not any(max(counts) == 1 for _, counts, _ in splits)):
        yield from _end_to_end(parts, shards, is_padded)
    if len(shards) > 1 and not splits:
        alone = [compare(parts, [shard], is_padded) for shard in shards]
        yield Comparison(min(each.outcome for each in alone), np.concatenate([each.wrong for each in alone]))


def _oriented(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> tuple[Sequence[Matrix], list[_Split]]:
    """`parts`, turned if only then they split evenly into `shards`, and the ways in which they do."""
    if not (splits := _splits(parts, shards)) and (splits := _splits(turned := [p.turned() for p in parts], shards)):
        return turned, splits
    return parts, splits


def _splits(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> list[_Split]:
    if len(parts) > _MOST_PARTS or len({shard.shape for shard in shards}) > 1:
        return []
    blocks = tuple((part.sums.rows.shape[1], part.sums.columns.shape[1]) for part in parts)
    return _even_splits(tuple(part.shape for part in parts), blocks, shards[0].shape, len(shards))


@functools.lru_cache(1024)
def _even_splits(parts: tuple[Shape, ...], blocks: tuple[Shape, ...], shard: Shape, ranks: int) -> list[_Split]:
    divisors, found = [count for count in range(1, ranks + 1) if ranks % count == 0], []
    for axis in (0, 1):
        for counts in itertools.product(*([n for n in divisors if each[axis] % n == 0] for each in blocks)):
            pieces = [(h // n, w) if axis == 0 else (h, w // n) for (h, w), n in zip(parts, counts, strict=True)]
            fits = sum(height for height, _ in pieces) == shard[0] and all(width == shard[1] for _, width in pieces)
            if fits and (axis == 0 or max(counts) > 1):
                found += [(axis, counts, period) for period in divisors if all(period % n == 0 for n in counts)]
    return found


def _expected(
    parts: Sequence[Matrix], ranks: int, axis: int, counts: Sequence[int], period: int
) -> tuple[Array, Array]:
    """Each rank's total, and the sum of all ranks' moments, where each holds a piece of each part."""
    totals, moments, top = [], [], 0
    for part, count in zip(parts, counts, strict=True):
        blocks = (part.sums.rows, part.sums.columns)[axis]
        pieces = blocks.reshape(len(blocks), count, -1).sum(2) % MODULUS
        totals.append(pieces[:, np.arange(ranks) % period * count // period].T)
        moved = part.sums.moments.copy()
        moved[:, axis] -= pieces @ np.arange(count) * (part.shape[axis] // count)
        moved[:, 0] += top * part.sums.total
        moments.append(moved % MODULUS * (ranks // count))
        top += part.shape[0] // (count if axis == 0 else 1)
    return np.sum(totals, 0) % MODULUS, np.sum(moments, 0)


def _end_to_end(parts: Sequence[Matrix], shards: Sequence[Matrix], is_padded: bool) -> Iterator[Comparison]:
    """For uneven shards, zeros at the end, and a tensor whose segments are each split over the ranks."""
    sent, held = (sum(each.shape[0] * each.shape[1] for each in side) for side in (parts, shards))
    ours, theirs = (np.sum([each.sums.total for each in side], 0) for side in (parts, shards))
    wrong = (theirs - ours) % MODULUS != 0
    if held < sent or (wrong.any() and held > sent and not is_padded):
        return
    if wrong.any():
        yield Comparison(Outcome.DIFFERS, np.tile(wrong, (len(shards), 1)))
        return
    yield Comparison(Outcome.REORDERED, np.ones((len(shards), len(wrong)), bool))
    expected, width = _joined(parts, 0), parts[0].shape[1]
    if all(shard.shape[1] >= width for shard in shards):
        yield _ordered(_joined(shards, 0), expected, len(shards))
        if len({len(shard.segments) for shard in shards}) == 1:
            yield _ordered(_interleaved(shards), expected, len(shards))
    yield _ordered(_joined(shards, 1), expected, len(shards))


def _joined(matrices: Sequence[Matrix], axis: int) -> Array:
    moments, start = np.zeros_like(matrices[0].sums.moments), 0
    for each in matrices:
        moments += each.sums.moments
        moments[:, axis] += start * each.sums.total
        start += each.shape[axis]
    return moments


def _interleaved(shards: Sequence[Matrix]) -> Array:
    moments, top = np.sum([shard.sums.moments for shard in shards], 0), 0
    for index in range(len(shards[0].segments)):
        for shard in shards:
            moments[:, 0] += (top - sum(shard.segments[:index])) * shard.sums.segments[:, index]
            top += shard.segments[index]
    return moments


def _ordered(held: Array | int, expected: Array, shards: int) -> Comparison:
    wrong = ((held - expected) % MODULUS).any(1)
    return Comparison(Outcome.REORDERED if wrong.any() else Outcome.EQUAL, np.tile(wrong, (shards, 1)))
