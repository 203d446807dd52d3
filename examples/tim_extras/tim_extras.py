"""Once this package is installed, its entry point registers both functions in every process."""

import math

from torch import Tensor

from tim_plugin import Batch, register_correction, register_loss


@register_correction("max_ratio")
def max_ratio(batch: Batch, limit: float = 10.0) -> Tensor:
    """Drop a sequence if any token's ratio is beyond `limit`, in either direction."""
    return batch.log_ratio.abs().amax(-1, keepdim=True) <= math.log(limit)


@register_loss("rollout_reinforce")
def rollout_reinforce(batch: Batch, cap: float = 2.0) -> Tensor:
    """REINFORCE, weighted by θ / rollout up to `cap`."""
    ratio = (batch.log_probs.detach() - batch.rollout_log_probs).clamp(max=math.log(cap)).exp()
    return -ratio * batch.advantages * batch.log_probs
