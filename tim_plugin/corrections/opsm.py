"""Off-policy sequence masking."""

from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from tim_plugin.corrections.registry import register_correction
from tim_plugin.data.batch import Batch


@register_correction("opsm", needs_policy=True, rowwise=True)
def opsm(batch: Batch, delta: NonNegativeFloat = 0.1, behavior: Literal["rollout", "old"] = "rollout") -> Tensor:
    """Drop a sequence when its mean advantage is negative and mean(log b - log θ) > delta.

    b is the rollout, as in DeepSeek-V3.2, or the old policy, which cannot see the engine's mismatch.
    """
    if behavior == "rollout":
        behavior_log_probs = batch.rollout_log_probs
    else:
        behavior_log_probs = batch.old_log_probs
    divergence = batch.sequence_mean(behavior_log_probs - batch.log_probs)
    return (batch.sequence_mean(batch.advantages) >= 0) | (divergence <= delta)
