"""A correction and a loss in a file that is not installed: `++tim.plugins=[examples/loose_plugin.py]`."""

from torch import Tensor

from tim_plugin import Batch, register_correction, register_loss


@register_correction("min_probability")
def min_probability(batch: Batch, floor: float = 1e-4) -> Tensor:
    """Drop the tokens that the rollout found least likely, where the two sides differ most."""
    return batch.rollout_log_probs.exp() >= floor


@register_loss("reinforce")
def reinforce(batch: Batch, baseline: float = 0.0) -> Tensor:
    return -(batch.advantages - baseline) * batch.log_probs
