"""The ways to split fused matrices evenly over ranks, and the sums that each rank would then have."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tim_plugin.guard.weights.sums import MODULUS, Array, Sums, hashes

Shape = tuple[int, int]
# No engine fuses more projections than this, and the ways to split them grow exponentially.
MOST_PARTS = 6
_LOWEST = [torch.finfo(dtype).min for dtype in (torch.float32, torch.bfloat16, torch.float16)]
# The hashes of what engines pad with: zero, what a softmax ignores, and a neutral scale.
FILLS: list[int] = (hashes(torch.tensor([0, -torch.inf, 1, -1, *_LOWEST], device="cpu")).long() % MODULUS).tolist()


class Matrix(NamedTuple):
    """A stack of matrices of one shape, by their sums."""

    shape: Shape
    sums: Sums
    segments: tuple[int, ...]
    # How many times each element counts. It is above 1 in the sums of a group of experts.
    multiplicity: int = 1

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def turned(self) -> "Matrix":
        return self._replace(shape=self.shape[::-1], sums=self.sums.turned(), segments=self.shape[1:])

    def halves(self) -> list["Matrix"] | None:
        """Returns its two equal segments, such as gate and up.

        Their moments are right only in sum, so they split alike.
        """
        height = self.shape[0] // 2
        runs = self.sums.segments if self.sums.rows.shape[1] % 2 else self.sums.rows
        if self.segments != (height, height) or runs.shape[1] % 2:
            return None
        upper, lower = np.split(runs, 2, 1)
        moments = self.sums.moments.copy()
        moments[:, 0] -= height * (lower.sum(1) % MODULUS)
        halves = []
        for rows, its_moments in ((upper, moments), (lower, np.zeros_like(moments))):
            total = rows.sum(1, keepdims=True) % MODULUS
            sums = Sums(its_moments, rows, total, total)
            halves.append(Matrix((height, self.shape[1]), sums, (height,), self.multiplicity))
        return halves


class Split(NamedTuple):
    axis: int
    # The number of pieces of each part. Neighbouring ranks share a piece where there are fewer pieces than ranks.
    counts: tuple[int, ...]
    # After so many ranks the whole repeats.
    period: int
    pieces: tuple[Shape, ...]
    # The elements of a rank's shard that are no part of a piece.
    padding: int


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def even_splits(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> list[Split]:
    """Returns the splits whose pieces fit into a shard, one below the other, and that the parts' blocks are fine enough
    to show.
    """
    if len(parts) > MOST_PARTS or len({shard.shape for shard in shards}) > 1:
        return []
    blocks = tuple((part.sums.rows.shape[1], part.sums.columns.shape[1]) for part in parts)
    return _even_splits(tuple(part.shape for part in parts), blocks, shards[0].shape, len(shards))


@functools.lru_cache(1024)
def _even_splits(parts: tuple[Shape, ...], blocks: tuple[Shape, ...], shard: Shape, ranks: int) -> list[Split]:
    splits = []
    for axis in (0, 1):
        choices = [[count for count in divisors(ranks) if sizes[axis] % count == 0] for sizes in blocks]
        for counts in itertools.product(*choices):
            pieces = tuple(_piece(shape, axis, count) for shape, count in zip(parts, counts, strict=True))
            heights, widths = zip(*pieces, strict=True)
            if sum(heights) > shard[0] or max(widths) > shard[1] or (axis == 1 and max(counts) == 1):
                continue
            padding = shard[0] * shard[1] - sum(height * width for height, width in pieces)
            if not padding or len(set(counts)) <= 2:
                periods = [period for period in divisors(ranks) if not any(period % count for count in counts)]
                splits += [Split(axis, counts, period, pieces, padding) for period in periods]
    return splits


def _piece(shape: Shape, axis: int, count: int) -> Shape:
    if axis == 0:
        return (shape[0] // count, shape[1])
    return (shape[0], shape[1] // count)


def expected_totals(parts: Sequence[Matrix], split: Split, ranks: int) -> Array:
    """Returns the totals for each rank and each matrix of the stack, without the padding."""
    totals = []
    for part, count in zip(parts, split.counts, strict=True):
        places = np.arange(ranks) % split.period * count // split.period
        totals.append(_piece_totals(part, split.axis, count)[:, places].T)
    return np.sum(totals, 0) % MODULUS


def expected_moments(parts: Sequence[Matrix], split: Split, shards: Sequence[Matrix], fill: int) -> Iterator[Array]:
    """Yields the sum of all ranks' moments, for each place where the padding may be.

    `fill` is the hash of its value.
    """
    shard = shards[0]
    ranks = len(shards)
    for tops in _tops(split, shard):
        moments = np.zeros_like(parts[0].sums.moments)
        padded = _moments_of_ones(0, shard.shape)
        for part, count, piece, top in zip(parts, split.counts, split.pieces, tops, strict=True):
            moved = part.sums.moments.copy()
            moved[:, split.axis] -= _piece_totals(part, split.axis, count) @ np.arange(count) * piece[split.axis]
            moved[:, 0] += top * part.sums.total
            moments += moved % MODULUS * (ranks // count)
            padded -= _moments_of_ones(top, piece)
        yield moments + padded % MODULUS * (fill * ranks % MODULUS)


def _piece_totals(part: Matrix, axis: int, count: int) -> Array:
    blocks = part.sums.columns if axis else part.sums.rows
    return blocks.reshape(len(blocks), count, -1).sum(2) % MODULUS


def _tops(split: Split, shard: Matrix) -> set[tuple[int, ...]]:
    """Returns the first row of each piece: with all padding at the end, or with each piece in a segment of its own."""
    options = [[height for height, _ in split.pieces]]
    if split.padding:
        count = len(split.pieces)
        if len(shard.segments) == count:
            options.append(list(shard.segments))
        else:
            options.append([shard.shape[0] // count] * count)
    return {tuple(itertools.accumulate(heights[:-1], initial=0)) for heights in options}


def _moments_of_ones(top: int, shape: Shape) -> Array:
    height, width = shape
    by_row = width * (top * height + height * (height - 1) // 2)
    by_column = height * (width * (width - 1) // 2)
    return np.array([by_row % MODULUS, by_column % MODULUS])
