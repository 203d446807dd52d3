"""What the experiments of a live diagnosis show of each side."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cost, LiveTest
from tim_plugin.doctor.causes import all_causes, dropout, precision, stale_weights, trials_up_to
from tim_plugin.doctor.evidence.experiment import Departure, Experiment
from tim_plugin.doctor.live.attribution import NEXT_STEPS, attribute_side
from tim_plugin.doctor.live.comparisons import NEGLIGIBLE, WITH_MODULE, Comparisons, distance
from tim_plugin.doctor.live.experiments import Experiments
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import HeadScorer
from tim_plugin.doctor.rescore.search import Search, differences
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.thresholds import MATCH_TOLERANCE, REPRODUCED_SHARE

_MOST = 0.5  # of the gap


class LiveEvidence:
    """`sampler_shift` is the part of each token's d that the settings found after the head account for."""

    def __init__(self, experiments: Experiments) -> None:
        self._experiments = experiments
        self._compared = Comparisons(experiments)
        self._table = experiments.table
        self._tried: dict[Side, list[str]] = {}
        self.sampler_shift: Array = np.zeros(len(self._table))
        self.experiment = Experiment("live", self._table.rows[0].step, self._compared.gap)

    @property
    def has_reference(self) -> bool:
        """Returns whether the trainer's passes are steady enough for the gap to be split by them."""
        return not self._compared.is_erratic

    def gather(self) -> Experiment:
        experiments = self._experiments
        compared = self._compared
        shown = self.experiment.shown
        if compared.is_erratic:
            shown += [finding for finding in self._ask("trainer") if finding.cause == dropout.NAME]
            experiments.location = None
            experiments.untested.append("every other cause: the trainer's passes are too far apart to compare with")
            return self.experiment
        shown += self._ask("trainer")
        # The trainer's hidden states say nothing of an engine that has others, and some penalty would half fit.
        if compared.differs_in("prefill") and compared.differ("prefill", "alone"):
            experiments.untested.append("the settings of the head and the sampler: a module before them differs")
        else:
            with experiments.attempt("the settings of the head and the sampler"):
                shown += self._after_head()
        with experiments.attempt("the settings of the model"):
            self._of_prefill()
        explained = sum(found.share for found in shown) + sum(found.share for found in self.experiment.departures)
        if explained < _MOST and not self._table.lag.any():
            with experiments.attempt("the step's own log-probs"):
                self._of_rollout()
                self._of_recompute()
        return self.experiment

    def _ask(self, test: LiveTest) -> Iterator[Finding]:
        for cause in all_causes().values():
            if test in cause.from_live and (finding := cause.from_live[test](self._compared)):
                yield finding

    def _after_head(self) -> list[Finding]:
        """Returns each side's recorded log-probs against the trainer's own hidden states, through the checkpoint's
        head.
        """
        experiments = self._experiments
        compared = self._compared
        table = self._table
        hidden = experiments.hidden["replayed" if "replayed" in compared.columns else "alone"]
        scorer = HeadScorer(experiments.project(hidden), experiments.case.declared, table)
        # The noise was measured through the trainer's own head, which may be the one that scales the logits wrongly.
        noise = min(compared.run_noise, max(compared.gap / MATCH_TOLERANCE, NEGLIGIBLE))
        targets: dict[Side, Array] = {"engine": table.rollout, "trainer": table.trainer}
        for side, target in targets.items():
            search = Search(trials_up_to(Cost.LOGITS))
            plain = Fit(scorer, target, noise)
            fit = search.explain(plain)
            is_reproduced = fit.distance <= max(
                MATCH_TOLERANCE * noise, REPRODUCED_SHARE * min(plain.distance, fit.spread)
            )
            compared.fits[side] = fit if is_reproduced else plain
            self._tried[side] = list(search.tried)
        findings = [] if table.lag.any() else differences(compared.fits)
        if experiments.case.replays_sets:  # where the run skips the recompute, ours has had no sets
            findings = [finding for finding in findings if finding.cause != "truncated_sampling"]
        if findings or experiments.case.replays_sets:
            self.sampler_shift = compared.fits["trainer"].scores - compared.fits["engine"].scores
        return findings

    def _of_prefill(self) -> None:
        compared = self._compared
        location = self._experiments.location if compared.differs_in("prefill") else None
        # A prefill has no sampler, so a setting after the head that shows in it lies in the head.
        head_differs = any(fit.changes for fit in compared.fits.values()) and self.experiment.shown
        if "prefill" not in compared.columns or (head_differs and not location):
            return
        if compared.prefill_gap and self._table.rows[0].sync_fault:  # wrong weights would pass for any setting
            return
        share = compared.share(distance(compared.columns["prefill"], compared.columns["alone"]))
        module = location.module if location else None
        where = f" {location.summary}" if location else ""
        if found := next(self._ask("prefill"), None):
            found = replace(found, share=found.share * share, evidence=found.evidence + where, module=module)
            self.experiment.shown.append(found)
        elif compared.prefill_gap:
            if location:
                side, reason = attribute_side(compared)
            else:
                side, reason = ("unknown", "No module was found to differ.")
            suspects = []
            if precision.may_lose_updates(compared):
                side = "unknown"
                reason = "No module is far off."
                words = "The trainer computes in higher precision than the engine, whose rounding loses small updates."
                suspects.append(Finding(precision.NAME, "engine", 1, words, precision.FIX_ROUNDING))
            evidence = f"{compared.prefill_evidence}{where} {reason}"
            departure = Departure(side, share, evidence, NEXT_STEPS[side], suspects=suspects, module=module)
            self.experiment.departures.append(departure)

    def _departs(self, side: Side, tolerance: float = MATCH_TOLERANCE) -> Fit | None:
        """Both sides agree now. This one may have given other numbers during the step."""
        fit = self._compared.fits.get(side)
        size = min(distance(fit.target, fit.scores), self._compared.gap) if fit else 0
        return fit if size > tolerance * self._compared.run_noise else None

    def _of_rollout(self) -> None:
        compared = self._compared
        fit = self._departs("engine", WITH_MODULE if compared.differs_in("decode") else MATCH_TOLERANCE)
        if not fit or compared.prefill_gap:
            return
        if found := next(self._ask("rollout"), None):
            self.experiment.shown.append(found)
            return
        side: Side = "unknown"
        evidence = (
            f"The step's rollout is a mean |d| of {fit.distance:.2g} from the trainer. The engine was not run again."
        )
        suspects = []
        if "prefill" in compared.columns:
            side = "engine"
            evidence = (
                "When run again, the engine matches the trainer, by prefill and by decoding. The step's rollout is a "
                f"mean |d| of {fit.distance:.2g} from both, so it was sampled with different weights, a different "
                "prompt or a different cache."
            )
            if not self._table.rows[0].is_verified:
                suspects.append(Finding(stale_weights.NAME, side, 1, "The sync was not verified.", stale_weights.FIX))
        table = replace(self._table, trainer=fit.scores)
        share = fit.distance / compared.gap
        departure = Departure(side, share, evidence, table=table, suspects=suspects, ruled_out=self._tried["engine"])
        self.experiment.departures.append(departure)

    def _of_recompute(self) -> None:
        gap = self._compared.gap
        fit = self._departs("trainer")
        if not fit or gap <= fit.distance / MATCH_TOLERANCE:
            return
        share = min(fit.distance / gap, 1)
        if found := next(self._ask("recompute"), None):
            self.experiment.shown.append(replace(found, share=found.share * share))
            return
        evidence = (
            f"When run again, the trainer is a mean |d| of {fit.distance:.2g} from the log-probs that it gave in the "
            "step. Its inputs or its batch layout differed, or the log-probs were modified afterwards."
        )
        table = replace(self._table, rollout=fit.scores)
        departure = Departure("trainer", share, evidence, table=table, ruled_out=self._tried["trainer"])
        self.experiment.departures.append(departure)
