"""Rescoring with a model: which side departs from it, and which changes bring it near that side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cost, Residual
from tim_plugin.doctor.causes import all_causes, missing_image, precision, stale_weights, trials_up_to
from tim_plugin.doctor.evidence.captures import CaptureStats, current_tokens
from tim_plugin.doctor.evidence.experiment import Departure, Experiment
from tim_plugin.doctor.evidence.images import name_rows
from tim_plugin.doctor.evidence.selection import LOOKED_AT, rows_by_step, rows_of_nearest_step, select
from tim_plugin.doctor.kl_stats import KLStats
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.rounding import Rounding
from tim_plugin.doctor.rescore.scorer import Reference, Scorer
from tim_plugin.doctor.rescore.search import NO_GAP, Search, differences
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.table import k3_of
from tim_plugin.doctor.thresholds import MATCH_TOLERANCE, ORDINARY_K3, REPRODUCED_SHARE
from tim_plugin.errors import TimError

# Times the noise: a side that is any nearer leaves a forward pass, and a sweep of them, nothing to explain.
_WORTH_PASSES = 1.25
_WORTH_SWEEP = 4
# A gap that nothing explains gets this much room below an ordinary k3.
_WIDE_TOLERANCE = 10
# Of the gap: the model stands for a side that is any nearer to it. The other is judged beyond this times as far.
_NEAR_SHARE = 0.25
_BEYOND_NEARER = 1.5


@dataclass
class Rescoring:
    """`experiment` is None where the model says nothing about the capture.

    `rounding_k3` is what 16-bit arithmetic gives. `lost_updates` is the cause, should the gap be too large to pass.
    """

    experiment: Experiment | None
    notes: list[str] = field(default_factory=list)
    rounding_k3: float = 0.0
    lost_updates: Finding | None = None
    lacks_routes: bool = False


def with_trainer(stats: CaptureStats, reference: Reference) -> list[Row]:
    """Returns some rows of a capture that has only the engine's log-probs, with the model's in the trainer's place."""
    rows = rows_of_nearest_step(stats, reference, set())
    if not rows and (lacking := lacking_images(stats, reference)):
        raise TimError(f"there are no trainer_log_probs, and --model cannot stand in for the trainer. {lacking}")
    if not rows:
        raise TimError("no sampled token has a finite log-prob and a context that --model can score")
    scorer = Scorer(reference, select(rows, reference.model))
    filled = []
    for index, row in enumerate(scorer.rows):
        own = scorer.table.row == index
        mask = np.zeros_like(row.mask)
        mask[scorer.table.position[own]] = True
        trainer = np.zeros_like(row.rollout)
        trainer[mask] = scorer.scores()[own]
        filled.append(replace(row, mask=mask, trainer=trainer))
    return filled


def rescore(stats: CaptureStats, reference: Reference, steps: set[int]) -> Rescoring:
    """Rescores the one of `steps` that the model is nearest to, or picks among all steps if none is given."""
    if blind := _best(stats, rows_of_nearest_step(stats, reference, steps, blind=True)):
        found = _Rescorer(stats, reference, blind, lacks_images=True).run()
        # That a side has the log-probs of the model without any image needs no image to show.
        if found.experiment and found.experiment.shown:
            found.experiment.departures.clear()
            return found
    if rows := _best(stats, rows_of_nearest_step(stats, reference, steps)):
        return _Rescorer(stats, reference, rows, lacks_images=False).run()
    unfit = "Each token is from older weights, lacks a real log-prob or is outside the model's context"
    return Rescoring(None, [] if blind else [f"{unfit}, so --model was not used."])


def lacking_images(stats: CaptureStats, reference: Reference) -> str | None:
    """Describes the rows that cannot be rescored without their images."""
    rows = [row for row in dict.fromkeys([*stats.worst, *stats.sample]) if reference.lacks_media(row)]
    if not rows:
        return None
    reason = "The capture lacks the images or videos of"
    if not reference.pixels and any(row.image_files for row in rows):
        reason = "--model has no image processor that loads (some need torchvision) for"
    if len(stats.sample) == stats.rows:
        count = f"{len(rows)} rows"
    else:
        count = f"{len(rows)} of the rows that were looked at"
    return f"{reason} {count}, which could not be rescored: {name_rows([row.where for row in rows])}."


def _best(stats: CaptureStats, rows: list[Row]) -> list[Row]:
    """In a capture that was thinned out, the rows with routes are rescored best. A broken row needs none to show it."""
    if any(row.routes_omitted for row in rows if row in stats.broken):
        return rows
    return [row for row in rows if not row.routes_omitted] or rows


class _Rescorer:
    def __init__(self, stats: CaptureStats, reference: Reference, rows: Sequence[Row], lacks_images: bool) -> None:
        self._stats = stats
        self._rows = rows
        self._lacks_images = lacks_images
        self._scorer = Scorer(reference, select(rows, reference.model))
        self._table = self._scorer.table
        self._rounding = Rounding(self._scorer)
        self._noise = self._rounding.noise
        self._gap = float(self._table.gap.mean())
        self._is_verified = all(row.is_verified for row in self._scorer.rows)
        self._tried: dict[Side, dict[str, float]] = {}

    def run(self) -> Rescoring:
        plain: dict[Side, Fit] = {"engine": self._plain("engine"), "trainer": self._plain("trainer")}
        step = self._scorer.rows[0].step
        of_step = "" if step is None else f" of step {step}"
        distances = " and ".join(f"{fit.distance:.2g} from the {side}" for side, fit in plain.items())
        notes = [
            f"Rescored {len(self._table)} tokens in {len(self._scorer.rows)} rows{of_step}. "
            f"By mean |d| the model is {distances}; bfloat16 rounding moves it by {self._noise:.2g}."
        ]
        near, far = sorted(plain, key=lambda side: plain[side].distance)
        is_near = max(MATCH_TOLERANCE * self._noise, _NEAR_SHARE * self._gap)
        fits = dict(plain)
        fits[near] = self._fitted(near, plain[near], Cost.PASSES)
        # Where the model stands for neither side, a long search is not worth its time.
        fits[far] = self._fitted(far, plain[far], Cost.SWEEP if fits[near].distance <= is_near else Cost.FEW_PASSES)
        nearer = min(fit.distance for fit in fits.values())
        if nearer > is_near:
            notes.append(
                "Neither side matches --model, so this reports only what the capture shows. "
                "Pass the checkpoint that the trainer held at that step."
            )
            return Rescoring(None, notes)
        experiment = Experiment("rescoring", step, self._gap)
        found = differences(fits)
        limit = max(MATCH_TOLERANCE * self._noise, _BEYOND_NEARER * nearer)
        for side, fit in fits.items():
            own = [finding for finding in found if finding.side == side]
            if fit.distance <= limit:
                experiment.shown += own
            elif own or self._is_beyond_noise:
                others = sum(finding.share for finding in found if finding.side != side)
                self._add_departure(experiment, side, fit, own, 1 - others)
        if not experiment.shown and not experiment.departures:
            experiment.departures += self._beyond_rounding(fits)
        rounding_k3 = sum(usual.k3 for usual in self._rounding.usual.values())
        lost_updates = precision.lost_updates(fits["engine"], fits["trainer"])
        return Rescoring(
            experiment, notes, rounding_k3, lost_updates, any(row.routes_omitted for row in self._scorer.rows)
        )

    @property
    def _is_beyond_noise(self) -> bool:
        if self._table.k3.mean() > ORDINARY_K3:
            tolerance = MATCH_TOLERANCE
        else:
            tolerance = _WIDE_TOLERANCE
        return self._gap > tolerance * self._noise

    def _plain(self, side: str) -> Fit:
        target = self._table.rollout if side == "engine" else self._table.trainer
        is_verified = self._is_verified and side == "engine"
        fit = Fit(self._scorer, target, self._noise, is_verified=is_verified, quick=self._rounding.quick)
        fit = fit.rebased(self._rounding.bases)
        is_far = fit.distance > MATCH_TOLERANCE * self._noise
        return replace(fit, has_departed=is_far or _level(fit).exceeds(self._rounding.usual[side]))

    def _fitted(self, side: Side, fit: Fit, most: Cost) -> Fit:
        if self._lacks_images:
            trials = {}
        else:
            trials = trials_up_to(min(self._worth(side, fit), most))
        if self._is_in_bfloat16(side):
            passes = trials.keys() - trials_up_to(Cost.FEW_PASSES).keys()
        else:
            passes = set()
        search = Search(trials, passes, sweeps=trials.keys() - trials_up_to(Cost.PASSES).keys())
        fit = search.explain(fit).rebased(self._rounding.bases)
        self._tried[side] = search.tried
        return fit

    def _worth(self, side: Side, fit: Fit) -> Cost:
        if min(self._gap, fit.distance) > _WORTH_SWEEP * self._noise and fit.distance > _NEAR_SHARE * self._gap:
            return Cost.SWEEP
        if self._gap > self._noise and fit.distance > _WORTH_PASSES * self._noise:
            return Cost.PASSES
        # Beside a side in more bits the other may have them too, and then a fault can be as small as this noise.
        other = self._table.trainer if side == "engine" else self._table.rollout
        may_be_fine = self._rounding.is_fine(other) and not self._is_recorded_as_bfloat16(side)
        if self._gap > NO_GAP and (may_be_fine or fit.has_departed):
            return Cost.PASSES
        return Cost.FEW_PASSES

    def _is_in_bfloat16(self, side: Side) -> bool:
        """An engine whose type is not recorded is taken to have no more bits than the trainer."""
        if side == "engine" and not self._table.info.engine_dtype:
            return not self._rounding.is_fine(self._table.trainer)
        return self._is_recorded_as_bfloat16(side)

    def _is_recorded_as_bfloat16(self, side: Side) -> bool:
        info = self._table.info
        return (info.engine_dtype if side == "engine" else info.trainer_dtype) == "bfloat16"

    def _add_departure(self, experiment: Experiment, side: Side, fit: Fit, own: list[Finding], share: float) -> None:
        bare = fit.with_changes({name: rows for name, rows in fit.changes.items() if name not in _names(own)})
        unrounded = fit.with_changes({name: rows for name, rows in fit.changes.items() if not _rounds(rows)})
        is_near = fit.distance <= REPRODUCED_SHARE * bare.distance
        if not is_near and not fit.rounds and (found := self._from_residual(side, bare, share)):
            experiment.shown.append(found)
            return
        evidence = (
            f"The {side} is a mean |d| of {bare.distance:.2g} from the model, where rounding gives {self._noise:.2g}, "
            "and the other side matches it."
        )
        suspects = []
        shown_side = side
        if side == "trainer" and self._may_have_moved:
            words = "If --model is older than this step, it is the engine that still holds those weights."
            suspects.append(Finding(stale_weights.NAME, "engine", 1, words, stale_weights.FIX))
            if self._matches_earlier_trainer():
                shown_side = "unknown"
                evidence += (
                    " The trainer matched it at an earlier step, so the trainer may be correct, and --model out of "
                    "date."
                )
        table = current_tokens(self._rows[:LOOKED_AT])
        if fit.changes:
            if side == "engine":
                table = replace(self._table, trainer=bare.scores)
            else:
                table = replace(self._table, rollout=bare.scores)
        tried = self._tried[side]
        departure = Departure(
            shown_side,
            share,
            evidence,
            table=table,
            candidates=own,
            size=bare.distance,
            left=fit.distance,
            spread=fit.spread,
            rounding_effect=float(np.abs(fit.scores - unrounded.scores).mean()),
            suspects=suspects,
            ruled_out=[name for name in tried if name not in _names([*own, *suspects])],
        )
        experiment.departures.append(departure)

    def _from_residual(self, side: Side, fit: Fit, share: float) -> Finding | None:
        whole = current_tokens(self._rows[:LOOKED_AT])
        residual = Residual(side, fit, whole, share, self._may_have_moved, self._lacks_images)
        if self._lacks_images:
            return missing_image.from_residual(residual)
        tests = (cause.from_residual for cause in all_causes().values() if cause.from_residual)
        return next(filter(None, (test(residual) for test in tests)), None)

    @property
    def _may_have_moved(self) -> bool:
        """Returns whether the trainer may hold later weights than the model, and the engine not."""
        row = self._scorer.rows[0]
        version = row.step_key - 1 if row.trainer_version is None else row.trainer_version
        return version > 0 and not self._is_verified

    def _matches_earlier_trainer(self) -> bool:
        reference = self._scorer.reference
        by_step = rows_by_step(self._stats, reference, set())
        earlier = [step for step in sorted(by_step) if 0 <= step < self._scorer.rows[0].step_key]
        for step in dict.fromkeys(earlier[:1] + earlier[-2:]):
            scorer = Scorer(reference, select(by_step[step][:2], reference.model))
            if np.abs(scorer.table.trainer - scorer.scores()).mean() <= MATCH_TOLERANCE * self._noise:
                return True
        return False

    def _beyond_rounding(self, fits: Mapping[Side, Fit]) -> list[Departure]:
        """Returns a gap too small to tell its cause by, which is still more than this model's arithmetic gives."""
        usual = self._rounding.usual
        shared = fits["engine"].changes.keys() & fits["trainer"].changes.keys()
        fits = {side: fit.with_changes({name: fit.changes[name] for name in shared}) for side, fit in fits.items()}
        engine, trainer = (fit.target - fit.scores for fit in fits.values())
        gap = KLStats.of(k3_of(trainer - engine))
        most = max(usual.values(), key=lambda level: level.k3)
        sides = [side for side, fit in fits.items() if _level(fit).exceeds(usual[side])]
        # Both sides are off if the checkpoint is not quite theirs, and then only the gap between them counts.
        if not sides or not gap.exceeds(most.times(len(sides))):
            return []
        evidence = (
            f"k3 is {gap.k3:.2g} on the rescored tokens, where this model's rounding gives about "
            f"{sum(level.k3 for level in usual.values()):.2g}."
        )
        if len(sides) > 1:
            return [Departure("unknown", 1, evidence)]
        whole = current_tokens(self._rows[:LOOKED_AT])
        return [Departure(sides[0], 1, evidence, table=whole, ruled_out=list(self._tried[sides[0]]))]


def _level(fit: Fit) -> KLStats:
    return KLStats.of(k3_of(fit.scores - fit.target))


def _names(findings: Sequence[Finding]) -> set[str]:
    return {finding.cause for finding in findings}


def _rounds(rows: Sequence[object]) -> bool:
    return any(getattr(change, "rounds", False) for change in rows)
