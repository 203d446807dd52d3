"""One training run, seen from the trainer's driver: checks, corrections, metrics and captures for each step."""

import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from tim_plugin import health, metrics
from tim_plugin.batch import Batch
from tim_plugin.config import TimConfig
from tim_plugin.corrections.apply import correct_batch
from tim_plugin.doctor.capture import CaptureWriter, capture_record
from tim_plugin.errors import TimError
from tim_plugin.rollouts import Rollouts
from tim_plugin.tally import Sums, merge

# The run stops after this many steps in a row with nothing left to train on.
EMPTY_STEP_LIMIT = 5


class Run:
    """A step is one or more updates, each a `before_update` and an `after_update`, and then `end_step`.

    Args:
        mean_over: what the policy loss is a mean over.
        sampling: the configured temperature, top_p and top_k, for the captures.
    """

    def __init__(self, config: TimConfig, mean_over: Literal["tokens", "sequences"], sampling: Mapping[str, Any]):
        self.config = config
        self.capture = CaptureWriter(config.capture.dir, warn) if config.capture.dir else None
        self._mean_over = mean_over
        self._sampling = sampling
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
            self._capture(rollouts, {row: old[row] for row in rollouts.real_rows()})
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
        sums, self._updates, self._rollouts = merge(self._updates), [], None
        self._empty_steps = self._empty_steps + 1 if health.all_dropped(sums) else 0
        if self._empty_steps >= EMPTY_STEP_LIMIT:
            raise TimError(
                f"Every token was dropped for {EMPTY_STEP_LIMIT} steps in a row, so the run is not training. "
                f"{health.drop_advice(self.config, sums)}"
            )
        for kind, message in health.concerns(self.config, sums).items() if self.config.guard != "none" else ():
            self._warned[kind] += 1
            if self._warned[kind] <= 3 or self._warned[kind] % 10 == 0:
                warn(f"Step {self._step}: {message}")
        report = metrics.report(sums)
        if self.capture:
            report["tim/capture_failures"] = float(self.capture.failures)
        return report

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
        trainer = torch.zeros(len(rows), rollouts.mask.shape[1])
        for values, row in zip(trainer, rows, strict=True):
            values[: len(log_probs[row])] = log_probs[row]
        batch = Batch(
            rollout_log_probs=rollouts.rollout_log_probs[rows], old_log_probs=trainer, mask=rollouts.mask[rows]
        )
        metrics.tally_mismatch(batch, rollouts.on_policy()[rows])
        real = set(rollouts.real_rows())
        self._capture(rollouts, {row: values for row, values in zip(rows, trainer, strict=True) if row in real})
        return batch.tally.read()

    def _capture(self, rollouts: Rollouts, trainer_log_probs: Mapping[int, Tensor]) -> None:
        step, wanted = self._step, self.config.capture
        if not self.capture or step % wanted.every:
            return

        # A uniform sample, so that statistics of a capture estimate the batch's.
        rows = sorted(
            random.Random(step).sample(list(trainer_log_probs), min(wanted.sequences, len(trainer_log_probs)))
        )
        try:
            routes = dict(zip(rows, rollouts.load_routes(rows), strict=True)) if rollouts.load_routes else {}
        except Exception as error:
            self.capture.fail(step, f"{type(error).__name__}: {error}")
            return

        def records() -> Iterator[dict[str, Any]]:
            for row in rows:
                advantage = rollouts.advantages[row][rollouts.mask[row].bool()].float().mean()
                yield capture_record(
                    rollouts.trajectory(row, routes.get(row)),
                    rollouts.spread(row, trainer_log_probs[row]),
                    id=rollouts.ids[row],
                    step=step,
                    trainer_version=rollouts.trainer_version,
                    advantage=advantage.item() if advantage.isfinite() else None,
                    **self._sampling,
                )

        self.capture.write(step, records())


def warn(message: str) -> None:
    print(f"tim-plugin WARNING: {message}", file=sys.stderr, flush=True)
