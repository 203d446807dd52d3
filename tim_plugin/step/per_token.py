"""Corrections and metrics for a framework that passes single micro-batches, and does the averaging itself."""

import torch
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.data.batch import Batch
from tim_plugin.step import health, metrics
from tim_plugin.step.weighing import weigh


@torch.no_grad()
def correct_tokens(config: TimConfig, rollout: Tensor, old: Tensor, mask: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The weights, and for each metric the value at each token. All are [batch, tokens]."""
    batch = Batch(rollout_log_probs=rollout, old_log_probs=old, mask=mask)
    weights = weigh(config.active_corrections(needs_policy=False), batch, batch.float_mask)
    metrics.tally_inputs(batch, trainer_side=True)
    # A few confident rows may be all 0, so a micro-batch is too small to be called filler.
    health.refuse_bad_input(batch.tally.read() | {"rows": 0})
    sampled, d = mask.bool().float(), batch.clamped_log_ratio
    return weights, {
        "tim/k1": -d,
        "tim/k2": d.square() / 2,
        "tim/k3": batch.k3,
        "tim/abs_diff_mean": batch.log_ratio.abs(),
        "tim/differing_token_ratio": d.abs().sign(),
        "tim/non_finite_ratio": sampled - batch.float_mask,
        "tim/dropped_token_ratio": sampled - weights.sign(),
    }
