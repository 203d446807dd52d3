"""Finds the changes under which the model reproduces one side's log-probs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.rescore.changes import Change, Stage
from tim_plugin.doctor.rescore.fit import Fit, nearest
from tim_plugin.doctor.rows import Array
from tim_plugin.log import progress

NO_GAP = 1e-4  # a mean |d| that float32 rounding alone can give
Trials = Callable[[Fit], Iterable[Change]]
_MOST_CAUSES = 3
# A change is tried further if it leaves at most this much of the distance: of the worst row, of all, and of one row
# among others that it does not help.
_PREVIEW_PROGRESS = 0.95
_PROGRESS = 0.93
_ROW_PROGRESS = 0.8
# Of one cause's changes to the forward pass, the best so many on the worst row are run on all rows.
_FULL_PASSES = 3
# It is kept if the distance grows this many times without it: when the gap vanishes, and when it does not.
_NEEDED = 1.12
_NEEDED_ALONE = 1.8
# Beside another, it may only be taking up what the other's grid of values leaves.
_NEEDED_BESIDE = 1.6
# The gap has vanished within twice the noise, or at a tenth of what it was.
_VANISHED = 2
_VANISHED_SHARE = 0.1
# Times the noise: so near that no other cause is tried in its place, and no further one is sought.
_DONE = 1.3
# A side in bfloat16 comes no nearer than the noise, so a cause that takes a third of a small gap may be all of it.
_AT_ROUNDING = 1.1
_THIRD_GONE = 2 / 3
# Shares of the distance that are left: most is gone, and no other variant need be tried.
_MOST_GONE = 0.5
_BEST_TRIAL = 0.15
_EQUAL = 1e-5  # a distance within float32 rounding
# A change has to help by this many standard errors, unless the changes leave only this share of the gap.
_STEADY = 4
_ALL_BUT = 0.05
# It has to gain more than each of these shares: of what is left, of the gap, and of the noise or else a small gap.
_OF_REST = 0.12
_OF_GAP = 0.02
_OF_NOISE = 1.5
_OF_SMALL_GAP = 0.15


class Search:
    """`tried` has, for each cause whose changes were run, the least share of the distance that they left.

    The causes in `sweeps` take hundreds of passes, and are left out once the gap has vanished. Those in `passes`
    are left out once a cause has brought the side to its own rounding, so give them only for a side in bfloat16.
    """

    def __init__(
        self, trials: Mapping[str, Trials], passes: Collection[str] = (), sweeps: Collection[str] = ()
    ) -> None:
        self._trials = trials
        self._passes = passes
        self._sweeps = sweeps
        self.tried: dict[str, float] = {}
        self._dear: set[str] = set()  # those that need forward passes

    def explain(self, fit: Fit) -> Fit:
        """Add the change that helps most, refit the others, and repeat. Then drop those that are not needed."""
        start = fit.distance
        for _ in range(_MOST_CAUSES):
            if fit.distance < _EQUAL or (fit.changes and fit.distance <= _DONE * fit.noise):
                break
            best = self._best_addition(fit, retries=fit.distance <= _MOST_GONE * start)
            if best.distance > _PROGRESS * fit.distance:
                break
            fit = best
            if len(fit.changes) > 1:
                for cause in [*fit.changes] * 2:
                    fit = nearest([fit, self._best_of(fit.without(cause), cause)])
        return _pruned(fit, start)

    def _best_addition(self, fit: Fit, retries: bool) -> Fit:
        """With `retries`, most of the gap is gone, so that a cause which did not help before could now show."""
        best = fit
        for cause in progress(self._trials, "Trying causes", "cause"):
            if cause in fit.changes or (self.tried.get(cause, 0) > _PROGRESS and cause in self._dear and not retries):
                continue
            if cause in self._sweeps and best.distance <= _VANISHED * fit.noise:
                continue
            if cause in self._passes and best.distance <= min(_AT_ROUNDING * fit.noise, _THIRD_GONE * fit.distance):
                continue
            best = nearest([best, self._best_of(fit, cause)])
            if best.distance <= min(_DONE * fit.noise, _MOST_GONE * fit.distance):
                break
        return best

    def _best_of(self, fit: Fit, cause: str) -> Fit:
        table = fit.scorer.table
        best = fit
        chosen: list[Change | None] = [None] * len(table.rows)
        lowest = _ROW_PROGRESS * table.row_means(fit.errors)
        for change in self._promising(fit, cause):
            trial = fit.adding(change, cause)
            best = nearest([best, trial])
            if change.per_row:
                errors = table.row_means(trial.errors)
                for row in np.flatnonzero(errors < lowest):
                    chosen[row] = change
                    lowest[row] = errors[row]
                mixed = fit.with_changes({**fit.changes, cause: tuple(chosen)})
                if mixed.distance < _PROGRESS * best.distance:
                    best = mixed
            self._note(cause, best.distance / max(fit.distance, _EQUAL))
            if best.distance <= min(fit.noise, _BEST_TRIAL * fit.distance):
                break
        return best

    def _promising(self, fit: Fit, cause: str) -> Iterable[Change]:
        """A change to the forward pass is first tried on the worst row alone."""
        previews = {}
        for change in self._trials[cause](fit):
            if change.stage > Stage.FORWARD:
                yield change
            elif (left := fit.estimate(change)) < np.inf:
                self._dear.add(cause)
                self._note(cause, 1.0)
                if left < _BEST_TRIAL or (change.per_row and left < _PREVIEW_PROGRESS):
                    yield change
                elif left < _PREVIEW_PROGRESS:
                    previews[change] = left
        yield from sorted(previews, key=previews.__getitem__)[:_FULL_PASSES]

    def _note(self, cause: str, left: float) -> None:
        self.tried[cause] = min(self.tried.get(cause, 1.0), left)


def _pruned(fit: Fit, start: float) -> Fit:
    """A wrong cause with a free number can soak up part of any large gap."""
    has_vanished = fit.distance <= max(_VANISHED * fit.noise, _VANISHED_SHARE * start)
    needed = _NEEDED if has_vanished or fit.rounds else _NEEDED_ALONE
    while fit.changes:
        rest = nearest(map(fit.without, fit.changes))
        is_beside = bool(rest.changes) and not fit.rounds
        if rest.distance > max(needed, _NEEDED_BESIDE * is_beside) * fit.distance:
            break
        fit = rest
    return fit


def differences(fits: Mapping[Side, Fit]) -> list[Finding]:
    """Returns the changes that set the two sides apart. One that both sides share is no mismatch."""
    engine = fits["engine"]
    trainer = fits["trainer"]
    d = trainer.target - engine.target  # not clamped, since the model's is not

    def left(engine: Fit, trainer: Fit) -> Array:
        return np.abs(d - (trainer.scores - engine.scores))

    gap = float(np.abs(d).mean())
    rest = left(engine, trainer)
    if gap < NO_GAP or rest.mean() >= gap:
        return []
    least_gain = max(_OF_REST * rest.mean(), _OF_GAP * gap, min(_OF_NOISE * engine.noise, _OF_SMALL_GAP * gap))
    worth = {}
    for cause in {**engine.changes, **trainer.changes}:
        gains = left(engine.without(cause), trainer.without(cause)) - rest
        # By luck, a change may flip one near-tie the way that rounding did, which helps a few tokens a lot.
        is_steady = gains.mean() > _STEADY * gains.std() / np.sqrt(len(gains))
        is_large = rest.mean() < _ALL_BUT * gap or gains.mean() > _STEADY * max(rest.mean(), engine.noise)
        if (is_steady or is_large) and gains.mean() > least_gain:
            worth[cause] = gains.mean()
    explained = 1 - rest.mean() / gap
    return [_finding(fits, cause, explained * gain / sum(worth.values())) for cause, gain in worth.items()]


def _finding(fits: Mapping[Side, Fit], cause: str, share: float) -> Finding:
    effects = {side: np.abs(fit.scores - fit.without(cause).scores).mean() for side, fit in fits.items()}
    side = max(effects, key=effects.__getitem__)
    fit = fits[side]
    rows = len(fit.scorer.rows)
    changes = Counter(filter(None, fit.changes[cause]))
    when, fix, setting = changes.most_common(1)[0][0].describe(fit.scorer, side)
    if changes.total() < rows:
        some = f", in {changes.total()} of {rows} rows"
    else:
        some = ""
    evidence = (
        f"The model reproduces the {side}'s log-probs when {when}{some}: mean |d| falls from "
        f"{fit.without(cause).distance:.2g} to {fit.distance:.2g}."
    )
    return Finding(cause, side, share, evidence, fix, setting=setting)
