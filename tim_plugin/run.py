"""One training run, seen from the trainer's driver: each step's checks, corrections, metrics and captures."""

import random
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torch import Tensor
from torch.nn.functional import pad

from tim_plugin.config import TimConfig
from tim_plugin.data.capture import CaptureWriter
from tim_plugin.data.facts import Facts
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.data.tally import Sums, merge
from tim_plugin.errors import TimError
from tim_plugin.guard.alarms import Guard
from tim_plugin.guard.live import Diagnoser, LiveJob
from tim_plugin.log import Throttle, logger
from tim_plugin.step import health, metrics
from tim_plugin.step.apply import MeanOver
from tim_plugin.step.auto_threshold import remember
from tim_plugin.step.packed import correct_rows, measure_rows

# The run stops after this many steps in a row with nothing left to train on.
EMPTY_STEP_LIMIT = 5


class Run:
    """A step is one or more updates, each a `before_update` and an `after_update`, and then `end_step`.

    Args:
        mean_over: what the policy loss is a mean over.
        output_dir: where the guard's folder `anomalies` goes, if not beside the captures.
        writes: false on ranks that repeat another's work, and so leave the files to it.
    """

    def __init__(
        self, config: TimConfig, facts: Facts, mean_over: MeanOver, output_dir: str | Path, writes: bool = True
    ) -> None:
        self.config, self._facts, self._mean_over = config, facts, mean_over
        wanted, self.capture = config.capture, None
        if wanted.dir and writes:
            self.capture = CaptureWriter(wanted.dir, "step", wanted.step_bytes, wanted.total_bytes)
        self._folder = Path(config.capture.dir or output_dir)
        anomalies = self._folder / "anomalies" if writes else None
        self.guard = (
            Guard(config.guard == "stop", facts, anomalies, wanted.step_bytes) if config.guard != "none" else None
        )
        self.baselines: Sums = {}  # what an `auto` threshold knows of the earlier batches
        self._updates: list[Sums] = []
        self._rollouts: Rollouts | None = None
        self._step = self._empty_steps = 0
        self._throttle = Throttle()
        self._diagnoser: Diagnoser | None = None

    def allow_diagnosis(self, open_job: Callable[[int], LiveJob]) -> Diagnoser:
        """For a framework whose engine and trainer can be asked during the run."""
        self._diagnoser = Diagnoser(
            self.config.diagnose, self._facts, self._folder, open_job, self.config.capture.step_bytes
        )
        if self.guard:
            self.guard.diagnoser = self._diagnoser
        return self._diagnoser

    def before_update(self, rollouts: Rollouts, step: int) -> list[Tensor]:
        """Check and measure a whole batch. Returns each row's weights that need no θ, times the denominator's scale."""
        self._rollouts, self._step = rollouts, step
        traced = self._check_tokens(rollouts)
        old = rollouts.old_log_probs
        weights, sums = correct_rows(self.config, rollouts, self._mean_over, self.baselines)
        self.baselines = remember(self.baselines, sums)
        if self.guard:
            self.guard.step = step
        if self._diagnoser and not self._updates and self._diagnoser.is_due(step):
            self._diagnoser.diagnose(rollouts, step, **(self.guard.known_of_sync() if self.guard else {}))
        if old is not None and not self._updates:
            self._observe(rollouts, old, rollouts.real_rows)
        if self.guard:
            self.guard.check_filter("A correction", sums["dropped_sequences"], sums["offered_sequences"])
        self._updates.append(sums | traced)
        return weights

    def after_update(self, policy_sums: Iterable[Sums], first_log_probs: Mapping[int, Tensor]) -> None:
        """Take each rank's `PolicyStage` totals and, under bypass, θ of each row of the first mini-batch."""
        sums = merge(policy_sums)
        self.baselines = remember(self.baselines, sums)
        health.refuse_bad_input(sums)
        if first_log_probs and len(self._updates) == 1:  # later in a step, θ is no longer the old policy
            sums |= self._measure(first_log_probs)
        # Where corrections ran in the forward pass, their account of the final weights replaces the earlier one.
        self._updates[-1] |= sums

    def end_step(self) -> dict[str, float]:
        """The step's metrics. Raises once it is clear that the run is not training."""
        sums, self._updates, self._rollouts = merge(self._updates), [], None
        self._empty_steps = self._empty_steps + 1 if health.all_dropped(sums) else 0
        if self._empty_steps >= EMPTY_STEP_LIMIT:
            raise TimError(
                f"Every token was dropped for {EMPTY_STEP_LIMIT} steps in a row, so the run is not training. "
                f"{health.drop_advice(self.config, sums)}"
            )
        report = metrics.report(sums)
        if self.capture:
            report["tim/capture_failures"] = float(self.capture.failures)
        if self.guard:
            report |= self.guard.end_step()
            for kind, message in health.concerns(self.config, sums).items():
                if self._throttle.is_due(kind):
                    logger.warning("Step %d: %s", self._step, message)
        return report

    def close(self) -> None:
        if self.capture and not self.capture.wait():
            logger.warning("Gave up waiting for the last capture in %s.", self.capture.directory)

    def _check_tokens(self, rollouts: Rollouts) -> Sums:
        rows = rollouts.real_rows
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
        rollouts = self._rollouts
        trainer = list(rollouts.rollout_log_probs)  # stands in for the rows that are not looked at
        for row, values in log_probs.items():
            trainer[row] = pad(values.float(), (0, rollouts.lengths[row] - len(values)))
        self._observe(rollouts, trainer, [row for row in rollouts.real_rows if row in log_probs])
        return measure_rows(rollouts, trainer, sorted(log_probs))

    def _observe(self, rollouts: Rollouts, trainer: Rows, rows: list[int]) -> None:
        """Once a step, with the old policy's log-probs of `rows`."""
        step, wanted = self._step, self.config.capture
        if self.capture and step % wanted.every == 0:
            # A uniform sample, so that statistics of a capture estimate the batch's.
            sample = random.Random(step).sample(rows, min(wanted.sequences, len(rows)))
            verified = self.guard.sync_verified if self.guard else None
            facts = vars(self._facts) | {"sync_verified": verified}
            self.capture.write_rows(step, rollouts, trainer, sample, in_batch_order=True, **facts)
        if self.guard:
            self.guard.check_batch(rollouts, trainer, rows)
