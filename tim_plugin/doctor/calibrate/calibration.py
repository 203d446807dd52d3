"""Chooses a TIS bound and a rejection threshold from a capture, for a budget of dropped data."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.doctor.evidence.captures import blocks
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.table import Table
from tim_plugin.errors import TimError

BOUNDS = (1.25, 1.5, 2.0, 3.0, 5.0, 10.0)
# The proposed bound clips at most this part of the budget, since a clip biases the gradient and drops nothing.
_CLIP_PART = 0.1
_STEP_ROWS = 8  # a step with fewer has no share worth reporting
_BUDGETS = (4, 2, 1, 0.5, 0.2, 0)  # the candidates that are shown, as multiples of the budget

# These leave room for the rounding of training's float32.
_ROOM = 1.0001
_LEAST_THRESHOLD = 1e-9


@dataclass(frozen=True)
class Clip:
    """The shares of tokens that are clipped and of weight that is cut off."""

    upper: float
    clipped: float
    cut_weight: float
    ess: float
    length_bias: float


@dataclass(frozen=True)
class Rejection:
    """The shares that are dropped, and the rest with the proposed clip."""

    threshold: float
    sequences: float
    tokens: float
    ess: float
    length_bias: float


@dataclass(frozen=True)
class Calibration:
    """`length_bias` is the relative change in the mean length of an answer, when each counts by its mean weight."""

    budget: float
    rows: int
    clips: list[Clip]
    rejections: list[Rejection]
    clip: Clip
    rejection: Rejection

    @property
    def overrides(self) -> list[str]:
        return [
            f"++tim.corrections.tis.upper={self.clip.upper:g}",
            f"++tim.corrections.sequence_rejection.threshold={np.format_float_positional(self.rejection.threshold)}",
        ]


class Calibrator:
    """Keeps a few sums for each row, so that a capture of any size streams through."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._steps: list[Array] = []

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Passes the rows on, so that one reading serves a diagnosis too."""
        for block in blocks(rows):
            table = Table.of(block)
            table = table.where(table.finite)
            ratio = np.exp(table.d)
            columns = [table.row_sums(), table.row_sums(table.k3), table.row_sums(ratio)]
            for upper in BOUNDS:
                weights = ratio.clip(max=upper)
                columns += map(table.row_sums, (ratio > upper, weights, weights**2))
            self._parts.append(np.stack(columns)[:, columns[0] > 0])
            self._steps.append(np.array([row.step for row in block], float)[columns[0] > 0])
            yield from block

    def hardest_hit(self, threshold: float) -> tuple[int, float] | None:
        """Returns the step that would lose the largest share of its sequences, and that share.

        Thin steps are left out.
        """
        lengths, k3 = np.concatenate([part[:2] for part in self._parts], 1)
        steps = np.concatenate(self._steps)
        known = ~np.isnan(steps)
        numbers, index, counts = np.unique(steps[known], return_inverse=True, return_counts=True)
        if not (counts >= _STEP_ROWS).any():
            return None
        shares = np.bincount(index, (k3 / lengths > threshold)[known]) / counts * (counts >= _STEP_ROWS)
        return int(numbers[shares.argmax()]), float(shares.max())

    def propose(self, budget: float) -> Calibration:
        """Returns the tightest settings that drop at most `budget` of the tokens, and of the sequences."""
        if not 0 <= budget < 1:
            raise TimError(f"the budget is {budget:g}; expected a share from 0 to below 1, such as 0.05 or 5%")
        if not sum(part.shape[1] for part in self._parts):
            raise TimError("no sampled token has a finite log-prob on both sides, so there is nothing to calibrate on")
        sums = np.concatenate(self._parts, 1)
        lengths = sums[0]
        scores = sums[1] / sums[0]
        whole = sums[2].sum()
        by_bound = dict(zip(BOUNDS, sums[3:].reshape(len(BOUNDS), 3, -1), strict=True))

        def effects(upper: float, kept: Array) -> tuple[float, float]:
            _, weights, squares = by_bound[upper] * kept
            if not weights.any():
                return 0.0, 0.0
            mean_length = weights.sum() / (weights / lengths).sum()
            return weights.sum() ** 2 / (lengths.sum() * squares.sum()), mean_length / lengths.mean() - 1

        clips = [
            Clip(upper, over.sum() / lengths.sum(), max(1 - weights.sum() / whole, 0), *effects(upper, lengths > 0))
            for upper, (over, weights, _) in by_bound.items()
        ]
        clip = next((candidate for candidate in clips if candidate.clipped <= _CLIP_PART * budget), clips[-1])
        order = np.argsort(-scores)
        dropped = np.maximum(lengths[order].cumsum() / lengths.sum(), np.arange(1, len(order) + 1) / len(order))

        def rejection(share: float) -> Rejection:
            threshold = _round_up(scores[order[min(int(np.searchsorted(dropped, share, "right")), len(order) - 1)]])
            lost = scores > threshold
            return Rejection(threshold, lost.mean(), lengths[lost].sum() / lengths.sum(), *effects(clip.upper, ~lost))

        rejections = dict.fromkeys(rejection(budget * factor) for factor in _BUDGETS)
        return Calibration(budget, len(lengths), clips, list(rejections), clip, rejection(budget))


def _round_up(value: float) -> float:
    """Rounds up to three digits."""
    value = max(value * _ROOM, _LEAST_THRESHOLD)
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return float(f"{math.ceil(value / unit) * unit:.3g}")
