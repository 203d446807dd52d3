"""Corrections and metrics for a framework that passes single micro-batches, and does the averaging itself."""

import torch
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.data.batch import Batch
from tim_plugin.step import health, metrics
from tim_plugin.step.weighing import weigh


@torch.no_grad()
def measure_tokens(rollout: Tensor, old: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Returns, for each metric, the value at each token. All are [batch, tokens]."""
    batch = Batch(rollout_log_probs=rollout, old_log_probs=old, mask=mask)
    return _metrics(batch, mask, dropped=torch.zeros_like(batch.float_mask))


@torch.no_grad()
def correct_tokens(config: TimConfig, rollout: Tensor, old: Tensor, mask: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the weights, and the metrics as `measure_tokens` gives them."""
    batch = Batch(rollout_log_probs=rollout, old_log_probs=old, mask=mask)
    weights = weigh(config.active_corrections(needs_policy=False), batch, batch.float_mask)
    metrics.tally_inputs(batch, trainer_side=True)
    # A few confident rows may be all 0, so a micro-batch is too small to be called filler.
    health.refuse_bad_input(batch.accumulator.read() | {"rows": 0})
    return weights, _metrics(batch, mask, dropped=mask.bool().float() - weights.sign())


def _metrics(batch: Batch, mask: Tensor, dropped: Tensor) -> dict[str, Tensor]:
    d = batch.clamped_log_ratio
    return {
        "tim/k1": -d,
        "tim/k2": d.square() / 2,
        "tim/k3": batch.k3,
        "tim/abs_diff_mean": batch.log_ratio.abs(),
        "tim/differing_token_ratio": d.abs().sign(),
        "tim/non_finite_ratio": mask.bool().float() - batch.float_mask,
        "tim/dropped_token_ratio": dropped,
    }
