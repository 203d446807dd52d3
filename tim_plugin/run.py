"""One training run, seen from the trainer's driver: each step's checks, corrections, metrics and captures."""

import random
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

import torch
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.data.batch import Batch
from tim_plugin.data.capture import CaptureWriter, capture_record
from tim_plugin.data.findings import Finding
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.tally import Sums, merge
from tim_plugin.errors import TimError, warn
from tim_plugin.guard.batches import Guard, describe
from tim_plugin.guard.checksums import Checksums
from tim_plugin.guard.sync import EngineRecord
from tim_plugin.step import health, metrics
from tim_plugin.step.apply import correct_batch

# The run stops after this many steps in a row with nothing left to train on.
EMPTY_STEP_LIMIT = 5
# A filter that discards more than this share of a batch's rows is an anomaly.
_DISCARDED = 0.5


class Run:
    """A step is one or more updates, each a `before_update` and an `after_update`, and then `end_step`.

    Args:
        mean_over: what the policy loss is a mean over.
        facts: the run's settings for captures and the guard: temperature, top_p, top_k, max_lag and quantization.
        anomaly_dir: where the guard saves the batch of an anomaly.
    """

    def __init__(
        self,
        config: TimConfig,
        mean_over: Literal["tokens", "sequences"],
        facts: Mapping[str, Any],
        anomaly_dir: str,
    ) -> None:
        self.config = config
        self.capture = CaptureWriter(config.capture.dir, warn) if config.capture.dir else None
        self._mean_over = mean_over
        self._facts = facts
        self._guard = Guard(facts) if config.guard != "none" else None
        self._anomaly_dir = anomaly_dir
        self._engines: dict[str, EngineRecord] = {}
        self._sync_findings: list[Finding] = []
        self._anomalies = 0
        self.guard_seconds = 0.0
        self._examined: tuple[Tensor, list[int]] | None = None
        self._updates: list[Sums] = []
        self._rollouts: Rollouts | None = None
        self._step = 0
        self._empty_steps = 0
        self._warned: Counter[str] = Counter()

    def before_update(self, rollouts: Rollouts, step: int) -> Tensor:
        """Check and measure a whole batch. Returns the weights that need no θ, with the denominator's scale in them."""
        self._rollouts, self._step = rollouts, step
        traced = self._check_tokens(rollouts)
        old = rollouts.old_log_probs
        result = correct_batch(
            self.config, rollouts.rollout_log_probs, old, rollouts.mask, None, None, rollouts.on_policy()
        )
        if old is not None and not self._updates:
            self._observe(rollouts, old, rollouts.real_rows())
        self.note_filter("A correction", result.sums["dropped_sequences"], result.sums["offered_sequences"])
        self._updates.append(result.sums | traced)
        return result.weights.mul_(result.loss_scale(self._mean_over))

    def after_update(self, policy_sums: Iterable[Sums], first_log_probs: Mapping[int, Tensor]) -> None:
        """Take each rank's `PolicyStage` totals and, under bypass, θ of each row of the first mini-batch."""
        sums = merge(policy_sums)
        health.refuse_bad_input(sums)
        if first_log_probs and len(self._updates) == 1:  # later in a step, θ is no longer the old policy
            sums |= self._measure(first_log_probs)
        # Where corrections ran in the forward pass, their account of the final weights replaces the earlier one.
        self._updates[-1] |= sums

    def end_step(self) -> dict[str, float]:
        """The step's metrics. Raises once it is clear that the run is not training."""
        sums, self._updates, self._rollouts, self._examined = merge(self._updates), [], None, None
        self._empty_steps = self._empty_steps + 1 if health.all_dropped(sums) else 0
        if self._empty_steps >= EMPTY_STEP_LIMIT:
            raise TimError(
                f"Every token was dropped for {EMPTY_STEP_LIMIT} steps in a row, so the run is not training. "
                f"{health.drop_advice(self.config, sums)}"
            )
        for kind, message in health.concerns(self.config, sums).items() if self.config.guard != "none" else ():
            if self._is_due(kind):
                warn(f"Step {self._step}: {message}")
        report = metrics.report(sums)
        if self.capture:
            report["tim/capture_failures"] = float(self.capture.failures)
        if self._guard:
            report |= {"tim/guard/anomalies": float(self._anomalies), "tim/guard/seconds": self.guard_seconds}
            self._anomalies, self.guard_seconds = 0, 0.0
        if self._engines:
            report["tim/guard/sync_verified_ratio"] = min(engine.verified for engine in self._engines.values())
        return report

    def after_sync(self, sent: Checksums, held: Mapping[str, Checksums], version: int | None) -> None:
        """Compare each engine with what was sent. A fault is told at once, and acted on with the next batch."""
        found: dict[str, Finding] = {}
        for name, checksums in held.items():
            engine = self._engines.setdefault(name, EngineRecord(name, bool(self._facts.get("quantization"))))
            for finding in engine.check(sent, checksums, version):
                found.setdefault(finding.fix, finding)  # one engine of many is example enough
        self.report_sync(list(found.values()))

    def report_sync(self, findings: list[Finding]) -> None:
        if findings:
            self._sync_findings = findings
            if self._is_due("sync"):
                warn(f"A weight sync did not land. {describe(findings)}")

    def note_filter(self, name: str, dropped: float, offered: float) -> None:
        """A filter is about to discard `dropped` of the batch's `offered` rows."""
        if self._guard and dropped > _DISCARDED * offered:
            self._alarm(
                "filter",
                f"{name} discards {dropped / offered:.0%} of the batch's rows, which biases training and can hide a "
                "bug. The tim/ mismatch metrics are from before it. Find the cause with `tim doctor`, and then choose "
                "a threshold with `tim calibrate`.",
            )

    def close(self) -> None:
        if self.capture and not self.capture.wait():
            warn(f"Gave up waiting for the last capture in {self.capture.directory}.")

    def _check_tokens(self, rollouts: Rollouts) -> Sums:
        rows = rollouts.real_rows()
        audits = {row: audit for row in rows if (audit := rollouts.audits[row])}
        sums = metrics.version_sums(a.versions[-1][2] - a.versions[0][2] for a in audits.values() if a.versions)
        for row, audit in audits.items():
            if audit.problem and self.config.token_passthrough:
                raise TimError(
                    f"The trainer's tokens are not the engine's in trajectory {rollouts.ids[row]}, {audit.problem}. "
                    "The agent loop has to pass sampled ids on unchanged, and never re-encode their text. "
                    "To train on them anyway, set ++tim.token_passthrough=false"
                )
            if audit.fault:
                raise TimError(f"Trajectory {rollouts.ids[row]} cannot be trained on: {audit.fault}")
        if not self.config.token_passthrough:
            return sums
        differing = sum(audit.reencoding_differs for audit in audits.values())
        return sums | {"trajectories": len(rows), "checked": len(audits), "reencoding_differs": differing}

    def _measure(self, log_probs: Mapping[int, Tensor]) -> Sums:
        assert self._rollouts
        rollouts, rows = self._rollouts, sorted(log_probs)
        trainer = torch.zeros(rollouts.mask.shape)
        for row in rows:
            trainer[row, : len(log_probs[row])] = log_probs[row]
        batch = Batch(
            rollout_log_probs=rollouts.rollout_log_probs[rows], old_log_probs=trainer[rows], mask=rollouts.mask[rows]
        )
        metrics.tally_mismatch(batch, rollouts.on_policy()[rows])
        self._observe(rollouts, trainer, [row for row in rollouts.real_rows() if row in log_probs])
        return batch.tally.read()

    def _observe(self, rollouts: Rollouts, trainer: Tensor, rows: list[int]) -> None:
        """Once a step, with the old policy's log-probs of `rows`."""
        step, wanted = self._step, self.config.capture
        if self.capture and step % wanted.every == 0:
            # A uniform sample, so that statistics of a capture estimate the batch's.
            sample = sorted(random.Random(step).sample(rows, min(wanted.sequences, len(rows))))
            self._write(self.capture, rollouts, trainer, sample)
        if not self._guard:
            return
        started = time.perf_counter()
        faults, self._sync_findings = self._sync_findings, []
        findings, examined = self._guard.examine(rollouts, trainer, rows, step, bool(self._engines))
        self._examined = trainer, examined
        self.guard_seconds += time.perf_counter() - started
        if findings := faults or findings:  # wrong weights explain whatever shape the gap has
            self._alarm(findings[0].cause, describe(findings), sync_fault=asdict(faults[0]) if faults else None)

    def _alarm(self, kind: str, message: str, **facts: Any) -> None:
        self._anomalies += 1
        stops = self.config.guard == "stop"
        if not self._is_due(f"guard/{kind}") and not stops:
            return
        message = f"Step {self._step}: the guard found an anomaly. {message} {self._save_anomaly(facts)}".rstrip()
        if stops:
            raise TimError(f"{message}\nTo train on regardless, set ++tim.guard=warn")
        warn(message)

    def _save_anomaly(self, facts: Mapping[str, Any]) -> str:
        if not self._rollouts or not self._examined:
            return ""
        try:
            writer = CaptureWriter(self._anomaly_dir, warn, "anomaly")
        except TimError as error:
            return f"No capture was saved: {error}."
        self._write(writer, self._rollouts, *self._examined, **facts)
        self._examined = None
        if not writer.wait() or writer.failures:
            return ""
        return f"To look closer: tim doctor {shlex.quote(str(writer.path(self._step)))}"

    def _is_due(self, kind: str) -> bool:
        """The first three times, and then every tenth."""
        self._warned[kind] += 1
        return self._warned[kind] <= 3 or self._warned[kind] % 10 == 0

    def _write(
        self, writer: CaptureWriter, rollouts: Rollouts, trainer: Tensor, rows: Sequence[int], **facts: Any
    ) -> None:
        step = self._step
        try:
            routes = dict(zip(rows, rollouts.load_routes(list(rows)), strict=True)) if rollouts.load_routes else {}
        except Exception as error:
            writer.fail(step, f"{type(error).__name__}: {error}")
            return

        def records() -> Iterator[dict[str, Any]]:
            for row in rows:
                advantage = rollouts.advantages[row][rollouts.mask[row].bool()].float().mean()
                yield capture_record(
                    rollouts.trajectory(row, routes.get(row)),
                    rollouts.spread(row, trainer[row]),
                    id=rollouts.ids[row],
                    step=step,
                    trainer_version=rollouts.trainer_version,
                    advantage=advantage.item() if advantage.isfinite() else None,
                    **self._facts,
                    **facts,
                )

        writer.write(step, records())
