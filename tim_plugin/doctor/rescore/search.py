"""Finds the changes under which the model reproduces one side's log-probs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TypeVar

import numpy as np

from tim_plugin.doctor.rescore.lab import Change, Lab, Setup
from tim_plugin.doctor.rows import Array
from tim_plugin.log import progress

_Tuned = TypeVar("_Tuned", bound=Change)
_MOST_CAUSES = 3
# A change is tried further if it leaves at most this much of the distance, and taken up by a row at the second.
_PROGRESS, _ROW_PROGRESS = 0.93, 0.8
# It is kept if the distance grows this many times without it: when the gap vanishes, and when it does not.
_NEEDED, _NEEDED_ALONE = 1.12, 1.8
_VANISHED, _VANISHED_SHARE = 2, 0.1  # the gap has vanished within twice the noise, or at a tenth of what it was
_FOUND, _DONE = 1.2, 1.3  # times the noise: so near that no other hypothesis is tried, and no further cause sought
_MOST_GONE, _BEST_TRIAL = 0.5, 0.25  # shares of the distance left: most is gone, and no other variant need be tried
_EQUAL = 1e-5  # a distance within float32 rounding
_FIRST_STEP, _SETTLED, _ROUNDS, _FLAT = 0.02, 0.002, 5, 1e-6  # of the secants, whose result is shown to two decimals


@dataclass(frozen=True)
class Fit:
    """`changes` has, for each hypothesis, the change in each row or None. `base` is no fault, and in every row."""

    lab: Lab
    target: Array
    changes: Mapping[ModuleType | None, tuple[Change | None, ...]] = field(default_factory=dict)
    base: Setup = ()

    def setups(self) -> list[Setup]:
        """Each row's changes, in the order in which they act."""
        rows = (filter(None, (each[row] for each in self.changes.values())) for row in range(len(self.lab.rows)))
        return [tuple(sorted([*self.base, *row], key=lambda each: (each.stage, type(each).__name__))) for row in rows]

    def scores(self) -> Array:
        table, setups = self.lab.table, self.setups()
        scores = np.empty(len(table))
        for setup in dict.fromkeys(setups):
            np.copyto(scores, self.lab.scores(setup), where=table.spread([each == setup for each in setups]))
        return scores

    def errors(self) -> Array:
        return np.abs(self.target - self.scores())

    def distance(self) -> float:
        return float(self.errors().mean())

    def rounds(self) -> bool:
        return any(change and change.rounds for rows in self.changes.values() for change in rows)

    def adding(self, hypothesis: ModuleType | None, change: Change) -> "Fit":
        return replace(self, changes={**self.changes, hypothesis: (change,) * len(self.lab.rows)})

    def without(self, hypothesis: ModuleType | None) -> "Fit":
        return replace(self, changes={key: rows for key, rows in self.changes.items() if key is not hypothesis})

    def rebased(self, bases: Sequence[Setup]) -> "Fit":
        return min((replace(self, base=base) for base in bases), key=Fit.distance)

    def tune(self, make: Callable[[float], _Tuned], start: float, bounds: tuple[float, float]) -> list[_Tuned]:
        """The change whose one number fits best, by secants and weighted medians. None if that is out of bounds."""
        value, other = start, start + _FIRST_STEP
        for _ in range(_ROUNDS):
            here, there = (self.adding(None, make(each)).scores() for each in (value, other))
            slopes = (there - here) / (other - value)
            moves = np.abs(slopes) > _FLAT
            if not moves.any():
                break
            steps, weights = (self.target - here)[moves] / slopes[moves], np.abs(slopes[moves])
            order = steps.argsort()
            step = steps[order][np.searchsorted(weights[order].cumsum(), weights.sum() / 2)]
            value, other = round(float(np.clip(value + step, *bounds)), 3), value
            if abs(value - other) < _SETTLED:
                break
        return [make(value)] if bounds[0] < value < bounds[1] else []


def explain(fit: Fit, cheap: Sequence[ModuleType], costly: Sequence[ModuleType], noise: float) -> Fit:
    """Add the change that helps most, refit the others, and repeat. Then drop those that are not needed."""
    start, useless = fit.distance(), set[ModuleType]()
    for _ in range(_MOST_CAUSES):
        best, before = fit, fit.distance()
        if before < _EQUAL or (fit.changes and before <= _DONE * noise):
            break
        for hypothesis in progress([*cheap, *costly], "Trying causes", "cause"):
            # One that did not help gets another turn once most of the gap is gone, and a lesser cause could show.
            if hypothesis in fit.changes or (
                hypothesis in useless and hypothesis in costly and before > _MOST_GONE * start
            ):
                continue
            trial = _best_of(fit, hypothesis, noise)
            if trial.distance() > _PROGRESS * before:
                useless.add(hypothesis)
            best = min(best, trial, key=Fit.distance)
            if best.distance() <= min(_FOUND * noise, _MOST_GONE * before):
                break
        if best.distance() > _PROGRESS * before:
            break
        fit = best
        if len(fit.changes) > 1:
            for hypothesis in [*filter(None, fit.changes)] * 2:
                fit = min(fit, _best_of(fit.without(hypothesis), hypothesis, noise), key=Fit.distance)

    # A wrong hypothesis with a free number can soak up part of any large gap.
    needed = (
        _NEEDED if fit.distance() <= max(_VANISHED * noise, _VANISHED_SHARE * start) or fit.rounds() else _NEEDED_ALONE
    )
    while fit.changes:
        rest = min(map(fit.without, fit.changes), key=Fit.distance)
        if rest.distance() > needed * fit.distance():
            break
        fit = rest
    return fit


def _best_of(fit: Fit, hypothesis: ModuleType, noise: float) -> Fit:
    table, best = fit.lab.table, fit
    chosen: list[Change | None] = [None] * len(table.rows)
    lowest = _ROW_PROGRESS * table.row_means(fit.errors())
    for change in hypothesis.trials(fit):
        trial = fit.adding(hypothesis, change)
        best = min(best, trial, key=Fit.distance)
        if change.per_row:
            errors = table.row_means(trial.errors())
            for row in np.flatnonzero(errors < lowest):
                chosen[row], lowest[row] = change, errors[row]
            mixed = replace(fit, changes={**fit.changes, hypothesis: tuple(chosen)})
            if mixed.distance() < _PROGRESS * best.distance():
                best = mixed
        if best.distance() <= min(noise, _BEST_TRIAL * fit.distance()):
            break
    return best
