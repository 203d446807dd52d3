"""A set of changes, held against one side's log-probs."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from tim_plugin.doctor.rescore.changes import Change, Setup, Stage, ordered
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array

_Tuned = TypeVar("_Tuned", bound=Change)
# Of the secants, whose result is shown to two decimals.
_FIRST_STEP = 0.02
_SETTLED = 0.002
_ROUNDS = 6
_FLAT = 1e-6
# A whole number is refined only from a start that leaves less than this of the distance.
_NEAR = 0.9
# A row goes wrong at the first token that is off by this share of its worst, and by this many times the noise.
_ONSET_SHARE = 0.1
_ONSET_NOISE = 5
# Times the noise. Rounding adds to a distance in quadrature, so it moves one of this size by about 3 %.
_ABOVE_ROUNDING = 4


@dataclass(frozen=True)
class Fit:
    """`changes` has, for each cause, the change in each row or None. `base` is no fault, and in every row.

    `noise` is the mean |d| that rounding gives. The side `is_verified` if the guard has proved its weights, and
    `has_departed` if it is further from the model than its own arithmetic explains. The change `quick` makes a pass
    cheaper, and adds that noise to it.
    """

    scorer: Scorer
    target: Array
    noise: float
    changes: Mapping[str, tuple[Change | None, ...]] = field(default_factory=dict)
    base: Setup = ()
    is_verified: bool = False
    has_departed: bool = False
    quick: Change | None = None

    @functools.cached_property
    def setups(self) -> list[Setup]:
        """Returns each row's changes."""
        rows = range(len(self.scorer.rows))
        return [ordered([*self.base, *filter(None, (own[row] for own in self.changes.values()))]) for row in rows]

    @functools.cached_property
    def scores(self) -> Array:
        table = self.scorer.table
        scores = np.empty(len(table))
        for setup in dict.fromkeys(self.setups):
            np.copyto(scores, self.scorer.scores(setup), where=table.spread([own == setup for own in self.setups]))
        return scores

    @property
    def errors(self) -> Array:
        return np.abs(self.target - self.scores)

    @property
    def distance(self) -> float:
        return float(self.errors.mean())

    @property
    def spread(self) -> float:
        """Returns the distance that the best constant would leave."""
        return float(np.abs(self.target - np.median(self.target)).mean())

    @property
    def rounds(self) -> bool:
        return any(change and change.rounds for rows in self.changes.values() for change in rows)

    @functools.cached_property
    def worst_row(self) -> int:
        """Ranks rows by a measure between a sum and a mean, so that neither the longest row nor the shortest always
        is.
        """
        table = self.scorer.table
        return int((table.row_sums(self.errors) / np.sqrt(table.row_sums() + 1)).argmax())

    @property
    def onsets(self) -> list[int]:
        """Returns, for each row that goes wrong, the position at which it does."""
        table = self.scorer.table
        found = []
        for row in range(len(table.rows)):
            errors = self.errors[table.row == row]
            is_off = errors > max(_ONSET_SHARE * errors.max(), _ONSET_NOISE * self.noise)
            if is_off.any():
                found.append(int(table.position[table.row == row][is_off.argmax()]))
        return found

    def adding(self, change: Change, cause: str = "") -> "Fit":
        return self.with_changes({**self.changes, cause: (change,) * len(self.scorer.rows)})

    def without(self, cause: str) -> "Fit":
        return self.with_changes({name: rows for name, rows in self.changes.items() if name != cause})

    def with_changes(self, changes: Mapping[str, tuple[Change | None, ...]]) -> "Fit":
        return replace(self, changes=changes)

    def rebased(self, bases: Sequence[Setup]) -> "Fit":
        return nearest(replace(self, base=base) for base in bases)

    def effect(self, change: Change) -> Array:
        """Returns what a change to the forward pass adds to the worst row's log-probs."""
        setup = ordered([*self.setups[self.worst_row], change])
        return self.scorer.preview(setup, self.worst_row) - self._worst_preview

    @property
    def _worst_preview(self) -> Array:
        return self.scorer.preview(self.setups[self.worst_row], self.worst_row)

    @property
    def worst_residual(self) -> Array:
        """Returns what the worst row's log-probs lack."""
        return (self.target - self.scores)[self.scorer.table.row == self.worst_row]

    def preview(self, change: Change) -> float:
        """Returns the share of the worst row's distance that a change to the forward pass leaves."""
        try:
            effect = self.effect(change)
        except Exception:  # the model cannot run like that, so no side does
            return math.inf
        return float(np.abs(self.worst_residual - effect).sum() / max(np.abs(self.worst_residual).sum(), _FLAT))

    def estimate(self, change: Change) -> float:
        """Returns `preview`, from a quick pass wherever the distance is far above that pass's noise, before and
        after.
        """
        before = np.abs(self.worst_residual).mean()
        floor = _ABOVE_ROUNDING * self.noise
        if self.quick is None or change.rounds or self.rounds or before <= floor:
            return self.preview(change)
        setup = (*ordered([*self.setups[self.worst_row], change]), self.quick)
        try:
            effect = self.scorer.preview(setup, self.worst_row) - self._worst_preview
        except Exception:  # it may still run in float32
            return self.preview(change)
        after = np.abs(self.worst_residual - effect).mean()
        return float(after / before) if after > floor else self.preview(change)

    def tune(self, make: Callable[[float], _Tuned], start: float, bounds: tuple[float, float]) -> list[_Tuned]:
        """Returns the change whose one number fits best, by secants and weighted medians.

        None if that is out of bounds.
        """
        value = start
        other = start + _FIRST_STEP
        for _ in range(_ROUNDS):
            here = self._residual(make(value))
            slopes = (here - self._residual(make(other))) / (other - value)
            moves = np.abs(slopes) > _FLAT
            if not moves.any():
                break
            step = _weighted_median(here[moves] / slopes[moves], np.abs(slopes[moves]))
            other = value
            value = round(float(np.clip(value + step, *bounds)), 3)
            if abs(value - other) < _SETTLED:
                break
        return [make(value)] if bounds[0] < value < bounds[1] else []

    def climb(self, make: Callable[[int], Change], starts: Iterable[int], bounds: tuple[int, int]) -> list[int]:
        """Returns the whole number that fits the worst row best, from the best of `starts`.

        None if no start is near.
        """

        def left(value: int, measure: Callable[[Change], float] = self.preview) -> float:
            return measure(make(value)) if bounds[0] <= value <= bounds[1] else math.inf

        best = min(starts, key=lambda value: left(value, self.estimate), default=None)
        if best is None or left(best) > _NEAR:
            return []
        step = max(best // 4, 2)
        while step:
            nearer = min((best, best - step, best + step), key=left)
            if nearer == best:
                step //= 2
            best = nearer
        return [best]

    def _residual(self, change: Change) -> Array:
        if change.stage <= Stage.FORWARD:
            return self.worst_residual - self.effect(change)
        return self.target - self.adding(change).scores


def nearest(fits: Iterable[Fit]) -> Fit:
    """Returns the first of those that are equally near."""
    return min(fits, key=lambda fit: fit.distance)


def _weighted_median(values: Array, weights: Array) -> float:
    order = values.argsort()
    return float(values[order][np.searchsorted(weights[order].cumsum(), weights.sum() / 2)])
