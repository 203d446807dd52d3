"""The stage that runs in each forward pass: the corrections that need θ, and the statistics of r_ppo."""

from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.corrections.registry import CORRECTIONS
from tim_plugin.data.accumulator import MetricAccumulator, Sums
from tim_plugin.data.batch import Batch
from tim_plugin.step import metrics
from tim_plugin.step.auto_threshold import AutoThreshold, is_auto
from tim_plugin.step.weighing import weigh


class PolicyStage:
    """Tallies on the device over any number of micro-batches, until `drain`.

    Attributes:
        baselines: for an `auto` threshold. Set them to `Run.baselines` before each update, on every rank.
    """

    def __init__(self, config: TimConfig, clip_range: tuple[float, float] | None = None) -> None:
        self._corrections = config.active_corrections(needs_policy=True)
        self._auto_thresholds = [AutoThreshold(*correction) for correction in self._corrections if is_auto(*correction)]
        self.baselines: Sums = {}
        self._clip_range = clip_range
        self._centered_tis = config.corrections.get("tis") if config.score_centering else None
        self._accumulator = MetricAccumulator()

    def __call__(self, weights: Tensor, **tensors: Tensor) -> tuple[Batch, Tensor]:
        """Returns the micro-batch built from `tensors`, and its final weights, given those from before the update."""
        batch = Batch(accumulator=self._accumulator, **tensors)
        decided = {auto.name: auto.judge_micro_batch(batch, self.baselines) for auto in self._auto_thresholds}
        weights = weigh(self._corrections, batch, weights * batch.float_mask, decided)
        metrics.tally_policy(batch, clip_range=self._clip_range)
        if self._centered_tis:  # only for the metrics: the loss applies it, to θ / rollout
            sides = {"rollout_log_probs": batch.rollout_log_probs, "old_log_probs": batch.log_probs}
            current = Batch(**sides, mask=batch.mask, accumulator=self._accumulator)
            metrics.tally_weights(batch, weigh([(CORRECTIONS["tis"], self._centered_tis)], current, weights))
        elif self._corrections:
            metrics.tally_weights(batch, weights)
        return batch, weights

    def drain(self) -> Sums:
        for auto in self._auto_thresholds:
            auto.end_update()
        accumulator = self._accumulator
        self._accumulator = MetricAccumulator()
        return accumulator.read()
