"""Whether one measurement of a model's mismatch is worse than another, as after an upgrade of the engine.

Tokens of a sequence are not independent, so whole sequences are resampled and counted.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# For each sequence, |trainer's log-prob - engine's| of each sampled token.
Gaps = Sequence[Sequence[float]]
LEAST_SEQUENCES = 16
# The gap is worse if it has surely grown by this factor, and no worse if it has surely not grown by the next.
WORSE = 1.1
TOLERATED = 1.5
# The chance that either end of the interval is passed, and the level of the test of outliers.
_ALPHA = 0.005
# Larger gaps count as this quantile of both measurements, so that no one token decides the mean.
_CLIPPED = 0.99
# An outlier is so many times that quantile of the baseline.
_OUTLIER = 5
_RESAMPLES = 4000


class Verdict(enum.Enum):
    NO_WORSE = "no worse"
    WORSE = "worse"
    UNDECIDED = "undecided"


class Regression(NamedTuple):
    verdict: Verdict
    # The mean gap over the baseline's, and its 99 % interval.
    ratio: float
    interval: tuple[float, float]
    # How many sequences have an outlier, in the baseline and now.
    outliers: tuple[int, int]

    def __str__(self) -> str:
        low, high = self.interval
        if self.verdict is Verdict.UNDECIDED:
            advice = " Save and compare more --sequences."
        else:
            advice = ""
        return (
            f"Against the baseline: {self.verdict.value}. The mean |d| is {self.ratio:.2f} times the baseline's "
            f"(99 % interval {low:.2f} to {high:.2f}). Sequences with an outlier: {self.outliers[1]}, and "
            f"{self.outliers[0]} in the baseline.{advice}"
        )


def compare_gaps(baseline: Gaps, now: Gaps) -> Regression:
    """A gap that is not finite counts as the largest."""
    old, new = ([np.nan_to_num(np.asarray(row, float), nan=np.inf) for row in side] for side in (baseline, now))
    cap = _quantile([*old, *new])
    generator = np.random.default_rng(0)
    old_means, new_means = (_resampled_means(side, cap, generator) for side in (old, new))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratios = np.where(new_means == old_means, 1.0, new_means / old_means)
    low, high = np.quantile(ratios[1:], [_ALPHA, 1 - _ALPHA], method="nearest").tolist()

    limit = _OUTLIER * _quantile(old)
    old_count, new_count = (sum(bool((row > limit).any()) for row in side) for side in (old, new))
    if low > WORSE or _chance_of_so_many(new_count, len(new), old_count, len(old)) < _ALPHA:
        verdict = Verdict.WORSE
    else:
        verdict = Verdict.NO_WORSE if high < TOLERATED else Verdict.UNDECIDED
    return Regression(verdict, float(ratios[0]), (low, high), (old_count, new_count))


def _quantile(rows: Sequence[NDArray[np.float64]]) -> float:
    return min(float(np.quantile(np.concatenate(rows), _CLIPPED, method="lower")), 1e30)


def _resampled_means(
    rows: Sequence[NDArray[np.float64]], cap: float, generator: np.random.Generator
) -> NDArray[np.float64]:
    """The first is that of the sequences as they are."""
    totals = np.array([row.clip(max=cap).sum() for row in rows])
    lengths = np.array([len(row) for row in rows])
    copies = generator.multinomial(len(rows), np.full(len(rows), 1 / len(rows)), 1 + _RESAMPLES)
    copies[0] = 1
    return copies @ totals / (copies @ lengths)


def _chance_of_so_many(count: int, rows: int, other_count: int, other_rows: int) -> float:
    """Returns Fisher's exact test: that `count` or more of all marked sequences fall among `rows` by chance."""
    marked = count + other_count
    ways = sum(math.comb(rows, own) * math.comb(other_rows, marked - own) for own in range(count, marked + 1))
    return ways / math.comb(rows + other_rows, marked)
