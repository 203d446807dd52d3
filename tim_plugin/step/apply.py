"""`correct`: the corrections and metrics of one padded batch."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.data.accumulator import Sums
from tim_plugin.data.batch import FLOOR, as_float, highest_if_clean
from tim_plugin.data.chunks import Chunk, by_length, in_order
from tim_plugin.errors import TimError, TimWarning
from tim_plugin.step import health, metrics
from tim_plugin.step.weighing import Columns, Weighing, loss_scale

MeanOver = Literal["tokens", "sequences"]
# Gathering rows by length pays where they are this wide, and it leaves less than this share of the padded batch.
_TRIMMED_WIDTH = 1024
_TRIMMED_SHARE = 0.7


@dataclass(frozen=True)
class Result:
    """What `correct` decided.

    Attributes:
        weights: float32, detached; multiplies the token loss; 0 where dropped or masked.
        keep: bool, where the weight is above 0.
        old_log_probs: the PPO anchor, finite everywhere; the rollout's under bypass. May share the input's memory.
        sums: the totals behind `metrics`, which add up across ranks where means do not.
    """

    weights: Tensor
    keep: Tensor
    old_log_probs: Tensor
    sums: Sums
    denominator: str

    @property
    def metrics(self) -> dict[str, float]:
        return metrics.report(self.sums)

    def loss_scale(self, mean_over: MeanOver = "tokens") -> float:
        """Returns the factor on a policy loss that is a mean over tokens or sequences. 1 unless `denominator: kept`."""
        return loss_scale(self.sums, self.denominator, mean_over)


def correct(
    config: TimConfig,
    *,
    rollout_log_probs: Tensor,
    old_log_probs: Tensor | None = None,
    mask: Tensor,
    advantages: Tensor | None = None,
    log_probs: Tensor | None = None,
) -> Result:
    """Measure the mismatch in one batch and weight its tokens. All tensors are [batch, tokens].

    No other rank is consulted. `advantages` may also be [batch, 1]. Under bypass, `old_log_probs` may be left out;
    the mismatch is measured against it if it is given, and else against `log_probs`.
    """
    if not isinstance(config, TimConfig):
        raise TimError(f"config is a {type(config).__name__}; pass TimConfig.model_validate(config)")
    if config.score_centering:
        raise TimError("score_centering is a loss on the logits, which correct() does not see. Leave it out here")
    for method, _ in config.active_corrections(needs_policy=True):
        if advantages is None or log_probs is None:
            raise TimError(f"{method.name} needs the policy: pass advantages= and log_probs= to correct()")
    if old_log_probs is None and not config.bypass:
        raise TimError("old_log_probs is missing, and only bypass works without it")
    result = correct_batch(config, rollout_log_probs, old_log_probs, mask, advantages, log_probs)
    if config.guard != "none":
        for message in health.concerns(config, result.sums).values():
            warnings.warn(message, TimWarning, stacklevel=2)
    return result


@torch.no_grad()
def correct_batch(
    config: TimConfig,
    rollout: Tensor,
    old: Tensor | None,
    mask: Tensor,
    advantages: Tensor | None = None,
    log_probs: Tensor | None = None,
) -> Result:
    """Does what `correct` does, without its warnings. With no `log_probs`, the corrections that need θ are left to the
    caller.

    With no `old`, this batch is under bypass.
    """
    if isinstance(advantages, Tensor) and isinstance(mask, Tensor) and advantages.shape == (*mask.shape[:1], 1):
        advantages = advantages.expand(mask.shape)
    _check_shapes(mask=mask, rollout_log_probs=rollout, old_log_probs=old, advantages=advantages, log_probs=log_probs)
    weighing = Weighing(config, log_probs is not None)
    (count, width) = mask.shape
    sampled = mask.bool()
    chunks = [Chunk(range(count), width)]
    if mask.is_cpu:
        chunks = weighing.required_chunks(count, width) or _cheapest_chunks(sampled)

    def cut(values: Tensor, chunk: Chunk) -> Tensor:
        rows = chunk.rows
        values = values[:, : chunk.width]
        if isinstance(rows, range):
            return values[rows.start : rows.stop]
        return values.index_select(0, torch.tensor(rows))

    columns = Columns(sampled, rollout, old, advantages, log_probs)
    parts = weighing.run(chunks, lambda chunk: columns.each(lambda values: cut(values, chunk)))
    is_trimmed = any(chunk.width < width for chunk in chunks)
    if len(chunks) > 1 or is_trimmed:
        keep = sampled.clone() if sampled is mask else sampled  # each chunk's part is read before it is written
        weights = _join(keep, zip(chunks, parts, strict=True), is_trimmed)
    else:
        weights = next(parts).float().contiguous()
        keep = weights.bool()

    sums = weighing.read()
    health.refuse_bad_input(sums)
    anchor = as_float(weighing.anchor(columns).detach())
    # Fresh memory is the dearest part of a large batch, so a clean input is not copied.
    if sums.get("unusable_max") or (is_trimmed and highest_if_clean(anchor) == math.inf):
        anchor = torch.threshold_(anchor.nan_to_num(FLOOR, FLOOR, FLOOR), FLOOR, 0.0)
    return Result(weights, keep, anchor, sums, config.denominator)


def _cheapest_chunks(sampled: Tensor) -> list[Chunk]:
    """Returns rows by length, without their padding, where that pays, and else in order."""
    flags = sampled.numpy()
    most = _TRIMMED_SHARE * sampled.numel()
    padded = in_order(*sampled.shape)
    if len(padded) == 1 or flags.shape[1] < _TRIMMED_WIDTH or np.count_nonzero(flags) >= most:
        return padded
    trimmed = by_length([row.tobytes().rfind(1) + 1 for row in flags])
    if sum(len(rows) * width for rows, width in trimmed) < most:
        return trimmed
    return padded


def _join(keep: Tensor, parts: Iterable[tuple[Chunk, Tensor]], has_gaps: bool) -> Tensor:
    """Returns the weights, with `keep` set to match. numpy's memory comes in huge pages, which take few page faults."""
    weights = torch.from_numpy((np.zeros if has_gaps else np.empty)(keep.shape, np.float32))
    for (rows, width), part in parts:
        if isinstance(rows, range):
            weights[rows.start : rows.stop, :width] = keep[rows.start : rows.stop, :width] = part.float()
        else:
            weights.numpy()[rows, :width] = keep.numpy()[rows, :width] = part.float().numpy()
    return weights


def _check_shapes(mask: Tensor, **others: Tensor | None) -> None:
    for name, values in {"mask": mask, **others}.items():
        if values is None and name not in ("mask", "rollout_log_probs"):
            continue
        if not isinstance(values, Tensor):
            raise TimError(f"{name} is a {type(values).__name__}; expected a tensor shaped [batch, tokens]")
        if values.dim() != 2 or values.numel() == 0:
            raise TimError(f"{name} is shaped {list(values.shape)}; expected [batch, tokens], neither of them 0")
        if values.shape != mask.shape:
            raise TimError(f"{name} is shaped {list(values.shape)}, but mask is {list(mask.shape)}")
        if values.device != mask.device:
            raise TimError(f"{name} is on {values.device}, but mask is on {mask.device}")
        if name.endswith("log_probs") and not values.is_floating_point():
            raise TimError(f"{name} has dtype {values.dtype}; expected floating point")
