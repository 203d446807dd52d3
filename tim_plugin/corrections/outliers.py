"""`auto` as a threshold: drop the rows whose score stands out from the run's level, within a budget.

    level = exp(Σ w log max(score, floor) / Σ w)        w = n / (n + 32), for a row of n tokens
    a row stands out if  score > 5 · level · (1 + 32 / n)

The level is a geometric mean, which a few broken rows hardly move, and whose sums add up over ranks and steps.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

AUTO = "auto"
Threshold = NonNegativeFloat | Literal["auto"]
FACTOR = 5.0
# The largest share of the rows that is dropped.
BUDGET = 0.2
# A few tokens carry most of a healthy row's mismatch, so the mean of a row that is not much longer than this is noisy.
_SHORT_ROW = 32
# In a healthy row of about this length, 2 / k3, the noise in the mean of d is as large as its expectation.
_SIGNAL_LENGTH = 1024


def signed_mean_score(means: Tensor, lengths: Tensor) -> Tensor:
    """Returns the size of each row's mean of d, on a scale on which healthy rows of any length are alike."""
    return means.abs() * (lengths / (lengths + _SIGNAL_LENGTH)).sqrt()


def peak_score(peaks: Tensor, lengths: Tensor) -> Tensor:
    """Returns each row's largest value, without the growth that its length alone would give it."""
    return peaks / (lengths + _SHORT_ROW).log()


def level_terms(scores: Tensor, lengths: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """Returns each row's part of the level's numerator, and of its denominator."""
    weights = lengths.double() / (lengths + _SHORT_ROW)
    return weights * scores.double().clamp(min=floor).log(), weights


def allowance(rows: Tensor) -> Tensor:
    """Returns how many of so many rows may be dropped."""
    return (rows.double() * BUDGET).floor().clamp(min=1)


def find_outliers(scores: Tensor, lengths: Tensor, level: Tensor | float, allowed: Tensor) -> Tensor:
    """Returns the `allowed` rows that stand out most, if so many do, shaped [rows, 1].

    Of equal rows, the earlier go first.
    """
    limits = FACTOR * level * (1 + _SHORT_ROW / lengths.double())
    excess = scores / limits
    ranks = torch.argsort(excess, dim=0, descending=True, stable=True).argsort(0)
    return (excess > 1) & (ranks < allowed)
