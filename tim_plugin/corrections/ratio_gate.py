"""A gate on the ratio of old to rollout."""

import math
from typing import Literal

from pydantic import PositiveFloat
from torch import Tensor

from tim_plugin.corrections.outliers import AUTO, Threshold, signed_mean_score
from tim_plugin.corrections.registry import Options, register_correction
from tim_plugin.corrections.tis import ROUNDING, check_bounds
from tim_plugin.data.batch import Batch, above, below


def _check(options: Options) -> None:
    if AUTO in options.values():
        if options != {"level": "geometric", "lower": AUTO, "upper": AUTO}:
            raise ValueError(
                "auto needs level=geometric, and sets both bounds. Give both bounds as numbers, or neither."
            )
        return
    if not options["lower"] and options["upper"] is None:
        raise ValueError("with no bound it would keep everything. Set lower above 0, upper, or both.")
    check_bounds(options)


@register_correction("ratio_gate", rowwise=True, check=_check)
def ratio_gate(
    batch: Batch,
    level: Literal["token", "geometric", "veto"] = "token",
    lower: Threshold | None = None,
    upper: PositiveFloat | Literal["auto"] | None = None,
) -> Tensor:
    """Keep, with weight 1, what lies in [lower, upper].

    `token`: a token, by exp(d). `geometric`: a sequence, by exp(mean d). `veto`: a sequence, if all its tokens do.
    Under `auto`, `row_scores` is called instead.
    """
    if level == "geometric":
        log_ratio = batch.sequence_mean(batch.log_ratio)
    else:
        log_ratio = batch.log_ratio
    low = below(log_ratio, math.log(float(lower)) - ROUNDING if lower else -math.inf)
    high = above(log_ratio, math.log(float(upper)) + ROUNDING if upper else math.inf)
    batch.log_mean("ratio_gate/below_ratio", low, is_finite=True)
    batch.log_mean("ratio_gate/above_ratio", high, is_finite=True)
    outside = low + high
    if level == "veto":
        outside = (outside * batch.float_mask).amax(-1, keepdim=True)
    return 1 - outside


def row_scores(batch: Batch, **_: object) -> Tensor:
    return signed_mean_score(batch.sequence_mean(batch.log_ratio), batch.lengths)
