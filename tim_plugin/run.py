"""One training run, seen from the trainer's driver: each step's checks, corrections, metrics and captures."""

import random
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tim_plugin.config import TimConfig
from tim_plugin.data.accumulator import Sums, merge
from tim_plugin.data.capture import CaptureWriter
from tim_plugin.data.record import FOLDER, RecordWriter, Settings, read_record, record_files
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.data.run_info import RunInfo
from tim_plugin.errors import TimError
from tim_plugin.failures import Failures
from tim_plugin.guard.alarms import Guard
from tim_plugin.guard.closing import closing_lines
from tim_plugin.guard.files import AnomalyFiles
from tim_plugin.guard.live import Diagnoser, LiveJob
from tim_plugin.guard.notices import UserHook
from tim_plugin.log import Throttle, logger
from tim_plugin.step import health, metrics
from tim_plugin.step.apply import MeanOver
from tim_plugin.step.audits import audit_sums, measurable, unsound_rows
from tim_plugin.step.auto_threshold import remember
from tim_plugin.step.packed import correct_rows, measure_rows
from tim_plugin.version import __version__

# The run stops after this many steps in a row with nothing left to train on.
EMPTY_STEP_LIMIT = 5


class Run:
    """A step is one or more updates, each a `before_update` and an `after_update`, and then `end_step`.

    Args:
        mean_over: what the policy loss is a mean over.
        output_dir: where the run's record goes, and the guard's folder `anomalies` if not beside the captures.
        writes: false on ranks that repeat another's work, and so leave the files to it.
    """

    def __init__(
        self, config: TimConfig, info: RunInfo, mean_over: MeanOver, output_dir: str | Path, writes: bool = True
    ) -> None:
        self.config = config
        self.failures = Failures("The plugin")
        self._info = info
        self._mean_over = mean_over
        wanted = config.capture
        self.capture = None
        if wanted.dir and writes:
            self.capture = CaptureWriter(wanted.dir, "step", wanted.step_bytes, wanted.total_bytes)
        self._folder = Path(wanted.dir or output_dir)
        self._files = AnomalyFiles(self._folder, wanted)
        self._output_dir = Path(output_dir).expanduser().absolute()
        self._record = RecordWriter(self._output_dir if writes else None)
        self._record_settings()
        self.guard = None
        if config.guard != "none":
            self.guard = Guard(config.guard == "stop", info, self._files if writes else None, self._record)
        self._hook = UserHook(config.on_incident) if config.on_incident and writes else None
        if self.guard and self._hook:
            self.guard.incidents.listeners.append(self._hook)
        self.baselines: Sums = {}  # what an `auto` threshold knows of the earlier batches
        self._updates: list[Sums] = []
        self._rollouts: Rollouts | None = None
        self._step = self._empty_steps = 0
        self._is_closed = False
        self._throttle = Throttle()
        self._diagnoser: Diagnoser | None = None

    def allow_diagnosis(self, open_job: Callable[[int], LiveJob]) -> Diagnoser:
        """This is for a framework whose engine and trainer can be asked during the run."""
        self._diagnoser = Diagnoser(self.config.diagnose, self._info, self._folder, open_job, self._files)
        if self.guard:
            self.guard.diagnoser = self._diagnoser
        return self._diagnoser

    def reconfigure(self, config: TimConfig, info: RunInfo) -> None:
        """Call this after a feature has been turned off."""
        self.config = config
        self._info = info
        if self.guard:
            self.guard.info = info
        if self._diagnoser:
            self._diagnoser.info = info
        self._record_settings()

    def record_metrics(self, step: int, metrics: Mapping[str, object], keys: Mapping[str, str]) -> None:
        """Records them from what the framework logs.

        `keys` has its own for `reward`, `entropy`, `length` and `grad_norm`.
        """
        with self.failures.contained("this step's metrics are not recorded"):
            values: Mapping[str, Any] = metrics
            self._record.add_step(step, {name: float(values[key]) for name, key in keys.items() if key in metrics})

    def before_update(self, rollouts: Rollouts, step: int) -> list[Tensor]:
        """Check and measure a whole batch. Returns each row's weights that need no θ, times the denominator's scale.

        The list is empty if the ranks that have `measured` the batch have stored the right weights already.
        """
        if not self._step and step > 1:
            self._resume(step)
        self._step = step
        self._is_closed = False
        is_first = not self._updates
        unsound = unsound_rows(self.config, rollouts)
        sums = audit_sums(self.config, rollouts) | {"rows_seen": len(rollouts.real_rows)}
        self._rollouts = rollouts = measurable(rollouts)
        weights = self._weigh(rollouts, unsound, sums)
        self._updates.append(sums)
        if self.guard:
            self.guard.step = step
        if self._diagnoser and is_first and self._diagnoser.is_due(step):
            self._diagnoser.diagnose(rollouts, step, **(self.guard.known_of_sync() if self.guard else {}))
        if rollouts.old_log_probs is not None and is_first:
            repairs = self.config.repair and self.config.weighs_loss
            for row in self._observe(rollouts, rollouts.old_log_probs, rollouts.real_rows, repairs):
                weights = weights or self._correct(rollouts)[0]
                weights[row].zero_()
        if self.guard:
            self.guard.check_filter("A correction", sums["dropped_sequences"], sums["offered_sequences"])
        return weights

    def after_update(self, policy_sums: Iterable[Sums], first_log_probs: Mapping[int, Tensor]) -> None:
        """Take each rank's `PolicyStage` totals and, under bypass, θ of each row of the first mini-batch."""
        sums = merge(policy_sums)
        self.baselines = remember(self.baselines, sums)
        if problem := health.bad_weights(sums):
            raise TimError(problem)
        if self.config.guard == "stop" and (problem := health.bad_advantages(sums)):
            raise TimError(problem)
        if first_log_probs and len(self._updates) == 1:  # later in a step, θ is no longer the old policy
            sums |= self._measure(first_log_probs)
        if not self._updates:  # the batch could not be read
            self._updates.append({})
        # Where corrections ran in the forward pass, their account of the final weights replaces the earlier one.
        self._updates[-1] |= sums

    def end_step(self) -> dict[str, float]:
        """Returns the step's metrics. Raises once it is clear that the run is not training."""
        sums = merge(self._updates)
        self._updates = []
        self._rollouts = None
        self._empty_steps = self._empty_steps + 1 if health.all_dropped(sums) else 0
        if self._empty_steps >= EMPTY_STEP_LIMIT:
            raise TimError(
                f"Every token was dropped for {EMPTY_STEP_LIMIT} steps in a row, so the run is not training. "
                f"{health.drop_advice(self.config, sums)}"
            )
        report = metrics.report(sums)
        self._record_step(report, sums)
        report["tim/errors"] = float(self.failures.take_count())
        if self.capture:
            report["tim/capture_failures"] = float(self.capture.failures)
        if self.guard:
            report |= self.guard.end_step()
            for kind, message in health.concerns(self.config, sums).items():
                self._warn(kind, message)
        return report

    def close(self) -> None:
        """Call this at the end of the run, however it ends. A second call does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        self.flush()
        if self._record.path and self._step:
            with self.failures.contained("the run has no closing verdict"):
                lines = closing_lines(read_record([self._record.path], []), self._output_dir)
                logger.info("\n".join(["tim-plugin closes:", *(f"  tim | {line}" for line in lines)]))
        if self._hook:
            self._hook.wait()

    def flush(self) -> None:
        """Wait for the files that are being written."""
        self._record.wait()
        if self.capture and not self.capture.wait():
            logger.warning("Gave up waiting for the last capture in %s.", self.capture.directory)

    def _record_settings(self) -> None:
        captures = str(self.capture.directory) if self.capture else None
        self._record.add(Settings(__version__, self.config.features, self.config.guard, self._info, captures))

    def _record_step(self, report: Mapping[str, float], sums: Sums) -> None:
        values = {name: report.get(f"tim/{name}") for name in ("k3", "k3_on_policy", "abs_diff_mean")}
        self._record.add_step(self._step, values | {"on_policy_tokens": sums.get("on_policy_tokens")})

    def _resume(self, step: int) -> None:
        if self.guard:
            with self.failures.contained("the guard's baseline is reset"):
                self.guard.resume(read_record(record_files(self._output_dir / FOLDER), []), step)

    def _correct(self, rollouts: Rollouts) -> tuple[list[Tensor], Sums]:
        return correct_rows(self.config, rollouts, self._mean_over, self.baselines)

    def _weigh(self, rollouts: Rollouts, unsound: dict[int, str], sums: Sums) -> list[Tensor]:
        """Returns each row's weights, or none if the ranks' stand. The batch's totals are added to `sums`."""
        weights: list[Tensor] = []
        if rollouts.measured:
            totals = rollouts.measured.totals
        else:
            weights, totals = self._correct(rollouts)
        self.baselines = remember(self.baselines, totals)
        if problem := health.bad_weights(totals):
            raise TimError(problem)
        if problem := self._bad_log_probs(totals):
            unsound = dict.fromkeys(rollouts.real_rows, problem) | unsound
        sums |= totals | {"fallback_rows": len(unsound)}
        if unsound:
            if self.config.rewrites_loss:
                outcome = "with the named features alone"
            else:
                outcome = "as without the plugin"
            share = f"{len(unsound)} of {sums['rows_seen']:.0f} rows"
            self._warn("fallback", f"{share} are trained {outcome}. {unsound[min(unsound)]}")
        if not self.config.rewrites_loss and (unsound or totals["dropped_tokens"]):
            weights = weights or self._correct(rollouts)[0]
            for row in unsound:
                weights[row].fill_(1.0)
            if totals["dropped_tokens"]:  # a token with no usable log-prob has no ratio, and keeps its plain loss
                for values, mask in zip(weights, rollouts.mask, strict=True):
                    values.masked_fill_(torch.logical_and(values == 0, mask), 1.0)
                sums |= {"dropped_tokens": 0, "dropped_sequences": 0}
        return weights

    def _bad_log_probs(self, totals: Sums) -> str | None:
        problem = health.bad_log_probs(totals, self._info.top_p)
        if problem and (self.config.rewrites_loss or self.config.guard == "stop"):
            raise TimError(problem)
        return problem

    def _warn(self, kind: str, message: str) -> None:
        if self._throttle.is_due(kind):
            logger.warning("Step %d: %s", self._step, message)

    def _measure(self, log_probs: Mapping[int, Tensor]) -> Sums:
        assert self._rollouts
        rollouts = self._rollouts
        trainer = list(rollouts.rollout_log_probs)  # stands in for the rows that are not looked at
        for row, values in log_probs.items():
            trainer[row] = pad(values.float(), (0, rollouts.lengths[row] - len(values)))
        self._observe(rollouts, trainer, [row for row in rollouts.real_rows if row in log_probs])
        totals = measure_rows(rollouts, trainer, sorted(log_probs))
        if problem := self._bad_log_probs(totals):
            self._warn("log-probs", problem)
        return totals

    def _observe(self, rollouts: Rollouts, trainer: Rows, rows: list[int], repairs: bool = False) -> list[int]:
        """Call this once a step, with the old policy's log-probs of `rows`.

        If it `repairs`, it returns the rows to leave out.
        """
        step = self._step
        wanted = self.config.capture
        if self.capture and step % wanted.every == 0:
            # A uniform sample, so that statistics of a capture estimate the batch's.
            sample = random.Random(step).sample(rows, min(wanted.sequences, len(rows)))
            facts = self.guard.capture_facts() if self.guard else vars(self._info)
            facts = facts | {"record": str(self._record.path)}
            with self.failures.contained("this step is not captured"):
                self.capture.write_rows(step, rollouts, trainer, sample, in_batch_order=True, **facts)
        if not self.guard:
            return []
        return self.guard.check_batch(rollouts, trainer, rows, repairs)
