"""What the experiments of a live diagnosis show: which side is at fault, and by which setting."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tim_plugin.data.findings import Finding, Side, ranked
from tim_plugin.doctor import hypotheses, shapes
from tim_plugin.doctor.experiment import explained
from tim_plugin.doctor.hypotheses import (
    constrained_decoding,
    dropout,
    logits_processor,
    packing_leak,
    precision,
    retokenized,
    routing,
    stale_prefix_cache,
    stale_weights,
    truncated_sampling,
    wrong_weights,
)
from tim_plugin.doctor.live.experiments import Experiments
from tim_plugin.doctor.live.referee import judge_sides
from tim_plugin.doctor.live.sides import DROPOUT
from tim_plugin.doctor.live.suspects import find_setting
from tim_plugin.doctor.rescore.lab import LogitsLab
from tim_plugin.doctor.rescore.search import Fit, explain
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import TINY, wild_tokens

# Two columns differ beyond this many times the mean |d| that rounding noise gives, or less if a module differs too.
_TOLERANCE, _WITH_MODULE = 2.5, 1.3
_NEGLIGIBLE = 2e-3  # a mean |d| whose k3 is a hundredth of a healthy run's
_WILD_AT_MOST = 10  # a distance leaves out at most 1 token in so many
_SLIGHT = 3  # times what precision explains. One update of SmolLM2-135M in float32 comes to 1.6
_FIX_DECODE = (
    "Look at what only decoding uses: the KV cache and its type, CUDA graphs (actor_rollout_ref.rollout.enforce_eager="
    "true turns them off), speculative decoding and the attention backend's decode kernel."
)


def distance(left: Array, right: Array) -> float:
    """Mean |d|, without the few tokens that one flipped expert can throw far."""
    gaps = np.sort(np.nan_to_num(np.abs(left - right), nan=1e3, posinf=1e3))
    wild = wild_tokens(len(gaps), _WILD_AT_MOST)
    return float(gaps[: len(gaps) - wild].mean())


class Causes:
    """`sampler_shift` is the part of each token's d that the settings found after the head account for."""

    def __init__(self, experiments: Experiments) -> None:
        self._experiments, self._columns, self._table = experiments, experiments.columns, experiments.table
        self._row = self._table.rows[0]
        self._noise = max(distance(self._columns["shaken"], self._columns["alone"]), _NEGLIGIBLE)
        # Errors in the logits grow as the temperature falls.
        self._run_noise = self._noise * max(experiments.temperature / self._row.divisor, 1)
        self._gap = max(distance(self._table.rollout, self._table.trainer), TINY)
        self._differs_inside = experiments.location is not None and experiments.location.phase == "prefill"
        self._fits: dict[Side, Fit] = {}
        self.sampler_shift = np.zeros(len(self._table))

    def find(self) -> list[Finding]:
        findings = list(self._of_dropout())
        if any(each.share for each in findings):  # every other comparison is noise then
            return findings
        findings += self._of_batching()
        after_head: list[Finding] = []
        # The trainer's hidden states say nothing of an engine that has others, and some penalty would half fit.
        if self._differs_inside and self._differ("prefill", "alone"):
            self._experiments.untested.append("the settings of the head and the sampler: a module before them differs")
        else:
            with self._experiments.attempt("the settings of the head and the sampler"):
                after_head = self._after_head()
        findings += after_head
        with self._experiments.attempt("the settings of the model"):
            findings += self._of_model(any(each.cause in ("logit_scale", "soft_cap") for each in after_head))
        if not any(each.share for each in findings) and not self._table.lag.any():
            findings += self._of_history()
        return ranked(findings)

    def _differ(self, left: str, right: str, tolerance: float = _TOLERANCE) -> float:
        """Their mean |d| if that is beyond the noise, and otherwise 0."""
        if left not in self._columns or right not in self._columns:
            return 0.0
        found = distance(self._columns[left], self._columns[right])
        return found if found > tolerance * self._noise else 0.0

    def _share(self, size: float) -> float:
        return min(size * self._experiments.temperature / self._row.divisor / self._gap, 1.0)

    def _of_dropout(self) -> Iterator[Finding]:
        fix = dropout.fix_for(self._experiments.settings.get("trainer", {}).get(DROPOUT, []))
        if size := self._differ("batch", "again", _WITH_MODULE):
            evidence = (
                f"The trainer does not repeat itself: two passes over the same batch differ by a mean |d| of {size:.2g}"
                f", where rounding gives {self._noise:.2g}. Dropout or other noise is active when it scores."
            )
            yield Finding(dropout.CAUSE, "trainer", max(self._share(size), 0.01), evidence, fix, tested=True)
        elif size := self._differ("batch", "training"):
            evidence = (
                f"Dropout is active in the trainer's updates, and moves its log-probs by a mean |d| of {size:.2g}. The "
                "recompute runs without it, so k3 does not show this, but every policy ratio does."
            )
            yield Finding(dropout.CAUSE, "trainer", 0, evidence, fix, tested=True)

    def _of_batching(self) -> Iterator[Finding]:
        if size := self._differ("batch", "alone"):
            evidence = (
                f"The trainer scores a row otherwise in a batch than alone: by a mean |d| of {size:.2g}, where "
                f"rounding gives {self._noise:.2g}. Rows see their neighbours or padding, or are numbered on from them."
            )
            yield Finding(packing_leak.CAUSE, "trainer", self._share(size), evidence, packing_leak.FIX, tested=True)
        # Older weights have routed otherwise by right.
        if "prefill" not in self._columns or any(row.lag is not None and row.lag.any() for row in self._table.rows):
            return
        if (size := self._differ("replayed", "alone")) and not self._differ("prefill", "alone"):
            evidence = (
                f"With its own routes the trainer matches the engine. With the recorded ones it is off by a mean |d| "
                f"of {size:.2g}, so those are not the routes of these tokens."
            )
            yield Finding(routing.CAUSE, "trainer", self._share(size), evidence, routing.FIX_RECORD, tested=True)

    def _after_head(self) -> list[Finding]:
        """Each side's recorded log-probs against the trainer's own hidden states, through the checkpoint's head."""
        experiments, table = self._experiments, self._table
        hidden = experiments.hidden["replayed" if "replayed" in self._columns else "alone"]
        lab = LogitsLab(experiments.project(hidden), experiments.case.declared, table)
        targets: dict[Side, Array] = {"engine": table.rollout, "trainer": table.trainer}
        # The noise was measured through the trainer's own head, which may be the one that scales the logits wrongly.
        noise = min(self._run_noise, max(self._gap / _TOLERANCE, _NEGLIGIBLE))
        self._fits = {side: explain(Fit(lab, each), hypotheses.ON_LOGITS, (), noise) for side, each in targets.items()}
        findings = [] if table.lag.any() else explained(lab, self._fits, noise)
        if experiments.case.replays_sets:  # where the run skips the recompute, ours has had no sets
            findings = [each for each in findings if each.cause != truncated_sampling.CAUSE]
        if findings or experiments.case.replays_sets:
            self.sampler_shift = self._fits["trainer"].scores() - self._fits["engine"].scores()
        return findings

    def _of_model(self, head_differs: bool) -> Iterator[Finding]:
        location, in_prefill = self._experiments.location, self._differs_inside
        size = self._differ("prefill", "alone", _WITH_MODULE if in_prefill else _TOLERANCE)
        if "prefill" not in self._columns or (head_differs and not in_prefill):
            return
        share = self._share(distance(self._columns["prefill"], self._columns["alone"]))
        where = f" {location.summary}" if location and in_prefill else ""
        evidence = f"By prefill the engine is a mean |d| of {size:.2g} from the trainer, where rounding gives "
        evidence += f"{self._noise:.2g}.{where}"
        if size and self._row.sync_fault:
            yield replace(self._row.sync_fault, evidence=self._row.sync_fault.evidence + where)
        elif found := find_setting(self._experiments, bool(size), self._noise):
            yield replace(found, share=found.share * share, evidence=found.evidence + where)
        elif size and self._row.quantization:
            yield replace(precision.from_quantization(self._row.quantization, evidence), tested=True)
        elif size and self._may_lose_updates():
            evidence += " The trainer computes in more bits than the engine, whose rounding loses small updates."
            yield Finding(precision.CAUSE, "engine", share, evidence, precision.FIX_ROUNDING)
        elif size and in_prefill:
            yield judge_sides(self._experiments, evidence, share)
        elif size:
            evidence += " No setting that was tried reproduces it."
            yield Finding("unknown", "unknown", share, evidence, shapes.next_steps(True), tested=True)

    def _may_lose_updates(self) -> bool:
        """Lost updates all pull one way, so they add up to a large gap though no module is far off."""
        (engine, trainer), location = self._experiments.case.dtypes, self._experiments.location
        is_slight = location is not None and max(location.layers.values()) < _SLIGHT
        return engine.itemsize < trainer.itemsize and is_slight

    def _of_history(self) -> Iterator[Finding]:
        """Both sides agree now. One of them may have given other numbers during the step."""
        for side, fit in self._fits.items():
            location = self._experiments.location
            decodes = side == "engine" and location is not None and location.phase == "decode"
            if (
                min(distance(fit.target, fit.scores()), self._gap)
                <= (_WITH_MODULE if decodes else _TOLERANCE) * self._run_noise
            ):
                continue
            if side == "engine":
                yield self._of_rollout(fit, decodes)
            elif self._gap > fit.distance() / _TOLERANCE:
                evidence = (
                    f"Asked again, the trainer is a mean |d| of {fit.distance():.2g} from the log-probs that it gave "
                    "in the step. Its batch was another, or they were changed on their way."
                )
                yield Finding("unknown", side, fit.distance() / self._gap, evidence, shapes.next_steps(True), True)

    def _of_rollout(self, fit: Fit, decodes: bool) -> Finding:
        experiments, share = self._experiments, fit.distance() / self._gap
        table = replace(self._table, trainer=fit.scores())
        decoding = distance(*experiments.decoded) if experiments.decoded else 0.0
        if decodes or decoding > _TOLERANCE * self._noise:
            evidence = (
                f"The engine's prefill matches the trainer, and its decoding does not: new tokens are a mean |d| of "
                f"{decoding:.2g} from its own prefill of them. {experiments.location.summary if decodes else ''}"  # type: ignore[union-attr]
            )
            return Finding("decode", "engine", share, evidence.strip(), _FIX_DECODE, tested=True)
        patterns = (constrained_decoding, stale_prefix_cache, retokenized)
        if found := shapes.first_match(patterns, table) or logits_processor.from_excess(-table.d, "engine", 1):
            return replace(found, side="engine", share=found.share * share, tested=True)
        if "prefill" not in self._columns:
            return shapes.unknown(table, "unknown", share, tested=True)
        evidence = (
            f"Asked again, the engine matches the trainer, by prefill and by decoding. The step's rollout is a mean "
            f"|d| of {fit.distance():.2g} from both, so it had other weights, another prompt or another cache."
        )
        if self._row.is_verified or not wrong_weights.is_a_policy(table):
            return Finding("unknown", "engine", share, evidence, shapes.next_steps(True), tested=True)
        return Finding(stale_weights.CAUSE, "engine", share, evidence, stale_weights.FIX, tested=True)
