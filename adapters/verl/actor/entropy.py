"""Spares the backward pass an entropy that veRL's loss only logs."""

from typing import Any

from verl.workers.utils.losses import ppo_loss


def detach_if_only_logged(loss: object, model_output: dict[str, Any]) -> dict[str, Any]:
    """`ppo_loss` multiplies the entropy by a coefficient of 0 too, which sends a gradient of zeros over the whole
    vocabulary. Any other loss may have its own use for the entropy."""
    config = getattr(loss, "keywords", {}).get("config")
    is_unused = getattr(loss, "func", None) is ppo_loss and getattr(config, "entropy_coeff", None) == 0
    if not is_unused or model_output.get("entropy") is None:
        return model_output
    return model_output | {"entropy": model_output["entropy"].detach()}
