"""Second-moment trust region (M2PO)."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from tim_plugin.corrections.registry import register_correction
from tim_plugin.data.batch import Batch


@register_correction("m2po", needs_policy=lambda options: options["variant"] == "paper")
def m2po(
    batch: Batch, threshold: NonNegativeFloat = 0.04, variant: Literal["mismatch", "paper"] = "mismatch"
) -> Tensor:
    """Drop the fewest tokens, largest m first, so that the mean of m over the eligible rest is ≤ threshold.

    `mismatch`: m = d², every token is eligible, and at least one is kept.
    `paper` (arXiv 2510.01161): m = (log θ - log rollout)², eligible where the ratio has moved with the advantage.
    """
    if variant == "mismatch":
        log_ratio, eligible = batch.log_ratio, batch.mask
    else:
        log_ratio = batch.ppo_log_ratio + batch.log_ratio
        eligible = log_ratio.sign() * batch.advantages > 0

    # In ascending order the running mean only grows, so the tokens to keep are a prefix.
    moments, order = log_ratio.square().masked_fill_(~eligible, torch.inf).flatten().sort(stable=True)
    within = (moments.double() - threshold).cumsum(0) <= 0
    if variant == "mismatch":
        within[:1].fill_(True)
    return torch.empty_like(within).scatter_(0, order, within).view(eligible.shape) | ~eligible
