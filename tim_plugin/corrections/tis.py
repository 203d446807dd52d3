"""Truncated importance sampling."""

import math
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from tim_plugin.corrections.registry import Options, register_correction
from tim_plugin.data.batch import Batch, above, below, clamp

# A ratio that is on a bound may land this far beyond it after rounding through log and exp. Bounds are inclusive.
ROUNDING = 1e-6


def check_bounds(options: Options) -> None:
    lower = options["lower"]
    upper = options["upper"]
    if lower is not None and upper is not None and lower > upper:
        raise ValueError(f"lower ({lower}) is above upper ({upper}). Both bound the ratio old / rollout.")


@register_correction("tis", rowwise=True, check=check_bounds)
def tis(
    batch: Batch,
    level: Literal["token", "sequence", "geometric"] = "token",
    action: Literal["clip", "mask"] = "clip",
    lower: NonNegativeFloat | None = None,
    upper: PositiveFloat | None = 2.0,
) -> Tensor:
    """Weight by w = exp(d), exp(Σd) or exp(mean d). Outside [lower, upper], clamp w or drop the tokens.

    With `action="mask"` at token level this is IcePop.
    """
    if level == "token":
        ratio = batch.ratio
    else:
        total = batch.log_ratio.sum(-1, keepdim=True)
        ratio = clamp(total if level == "sequence" else total / batch.lengths.clamp(min=1)).exp()

    weights, outside = bound(ratio, action, lower, upper)
    batch.log_mean("is_clip_ratio", outside, is_finite=True)
    return weights


def bound(ratio: Tensor, action: str, lower: float | None, upper: float | None) -> tuple[Tensor, Tensor]:
    """Returns `ratio` clipped or masked, and 1.0 where it was outside the bounds."""
    outside = above(ratio, (upper or math.inf) * (1 + ROUNDING))
    if lower:
        outside += below(ratio, lower * (1 - ROUNDING))
    return ratio.clamp(lower or 0.0, upper) if action == "clip" else ratio * (1 - outside), outside
