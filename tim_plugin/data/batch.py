"""What a correction or a loss sees: log-probs with every unusable value taken out."""

import math
from functools import cached_property

import torch
from torch import Tensor

from tim_plugin.data.accumulator import MetricAccumulator
from tim_plugin.errors import TimError

# Engines floor log-probs at -9999, which bfloat16 rounds to this.
FLOOR = -9984.0
# Log-ratios are clamped to this before they are exponentiated.
LOG_RATIO_LIMIT = 20.0


def as_float(values: Tensor) -> Tensor:
    """Returns `values` in float32, or float64 if they came so."""
    if values.dtype == torch.bool:
        values = values.view(torch.uint8)  # converts five times as fast on a CPU
    return values if values.dtype == torch.float64 else values.float()


def above(values: Tensor, bound: float) -> Tensor:
    """Returns `values > bound` as floats. On a CPU, arithmetic on these is many times faster than `where` on bools."""
    return torch.gt(values, bound, out=torch.empty_like(values))


def below(values: Tensor, bound: float) -> Tensor:
    """Returns `values < bound` as floats."""
    return torch.lt(values, bound, out=torch.empty_like(values))


def clean(log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the log-probs with 0 in place of NaN, ±inf and an engine's floor, and a float mask of the others."""
    floored = as_float(log_probs).nan_to_num(FLOOR, FLOOR, FLOOR)
    return torch.threshold(floored, FLOOR, 0.0), above(floored.detach(), FLOOR)


def highest_if_clean(log_probs: Tensor) -> float:
    """Returns the highest of them, or infinity if `clean` would change any. Waits for the device."""
    lowest, highest = map(float, log_probs.detach().aminmax())
    return highest if lowest > FLOOR else math.inf


def fill_unusable(log_probs: Tensor, fallback: Tensor) -> Tensor:
    """Returns `log_probs`, with `fallback` in place of NaN, ±inf and an engine's floor."""
    values, usable = clean(log_probs)
    return values + (1 - usable) * fallback


def clamp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)


def k3(ratio: Tensor) -> Tensor:
    """Returns q - 1 - log q.

    With the log of the rounded q, and not the log that q came from, this is as precise as expm1.
    """
    return (ratio - 1).sub_(ratio.log())


class Batch:
    """Finite tensors shaped [batch, tokens]. Treat them as read-only: every correction sees the same ones.

    Attributes:
        rollout_log_probs: from the engine that sampled the tokens.
        old_log_probs: the trainer's recompute before the update; the rollout's under bypass.
        log_ratio: d = old - rollout, and 0 outside the mask.
        mask: bool, the sampled tokens whose log-probs are finite.
        float_mask: the same as 0.0 and 1.0.
        lengths: [batch, 1], the count of tokens in each row's mask.
        highest: no log-prob is above this, padding included. It is infinite where they were not looked at.
    """

    def __init__(
        self,
        *,
        rollout_log_probs: Tensor,
        old_log_probs: Tensor,
        mask: Tensor,
        advantages: Tensor | None = None,
        log_probs: Tensor | None = None,
        accumulator: MetricAccumulator | None = None,
    ) -> None:
        self.accumulator = MetricAccumulator() if accumulator is None else accumulator
        sampled = as_float(mask.bool())
        self.sampled_lengths = sampled.sum(-1, keepdim=True)
        self.float_mask = sampled
        self.highest = -math.inf
        self.rollout_log_probs, _ = self._admit(rollout_log_probs.detach())
        self.old_log_probs, no_old = self._admit(old_log_probs.detach())

        self._log_probs = self._advantages = None
        if log_probs is not None:
            theta, no_theta = self._admit(log_probs)
            # With no usable anchor, a ratio of 1 leaves sequence-level ratios such as GSPO's undisturbed.
            self.old_log_probs = self.old_log_probs + no_old * theta.detach()
            self._log_probs = theta + no_theta * self.old_log_probs
        if advantages is not None:
            advantages = as_float(advantages.detach())
            self._advantages = advantages.nan_to_num(0.0, 0.0, 0.0)
            self.accumulator.add("non_finite_advantages", (self._advantages != advantages) * sampled)

        if self.float_mask is sampled:
            self.lengths = self.sampled_lengths
        else:
            self.lengths = self.float_mask.sum(-1, keepdim=True)
        self.log_ratio = (self.old_log_probs - self.rollout_log_probs).mul_(self.float_mask)

    def _admit(self, log_probs: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns the log-probs with 0 for each unusable value, and 1.0 at those tokens, which leave the mask."""
        log_probs = as_float(log_probs)
        highest = highest_if_clean(log_probs) if log_probs.is_cpu else math.inf  # there, looking costs no transfer
        self.highest = max(self.highest, highest)
        if highest < math.inf:
            return log_probs, 0.0
        log_probs, usable = clean(log_probs)
        self.accumulator.add("unusable_max", unusable := 1 - usable)
        self.float_mask = self.float_mask * usable
        return log_probs, unusable

    @cached_property
    def mask(self) -> Tensor:
        return self.float_mask.bool()

    @property
    def advantages(self) -> Tensor:
        """Returns the advantage of each token. A correction that reads this registers with `needs_policy=True`."""
        return _required(self._advantages, "advantages")

    @property
    def log_probs(self) -> Tensor:
        """Returns θ, with its gradient. A correction that reads this registers with `needs_policy=True`."""
        return _required(self._log_probs, "log_probs")

    @cached_property
    def ppo_log_ratio(self) -> Tensor:
        """Returns θ - old, detached, and 0 outside the mask."""
        return (self.log_probs.detach() - self.old_log_probs) * self.float_mask

    @cached_property
    def gap(self) -> Tensor:
        """Returns |d|."""
        return self.log_ratio.abs()

    @cached_property
    def widest_gaps(self) -> Tensor:
        """Returns each row's largest |d|, shaped [batch, 1]."""
        return self.gap.amax(-1, keepdim=True)

    @cached_property
    def clamped_log_ratio(self) -> Tensor:
        """Returns `log_ratio` itself, where it is known to be within the limit."""
        if self.log_ratio.is_cpu and self.widest_gaps.max() <= LOG_RATIO_LIMIT:
            return self.log_ratio
        return clamp(self.log_ratio)

    @cached_property
    def ratio(self) -> Tensor:
        """Returns exp(d), clamped."""
        return self.clamped_log_ratio.exp()

    @cached_property
    def k3(self) -> Tensor:
        """Returns the k3 estimate of each token's mismatch."""
        return k3(self.ratio)

    @cached_property
    def k3_sums(self) -> Tensor:
        """The result is shaped [batch, 1]."""
        return self.k3.sum(-1, keepdim=True)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Returns the mean of `values` over each row's mask, shaped [batch, 1], and 0 for an empty row."""
        return (values * self.float_mask).sum(-1, keepdim=True) / self.lengths.clamp(min=1)

    def log_mean(self, name: str, values: Tensor, is_finite: bool = False) -> None:
        """Log the mean of the finite `values` in the mask as `tim/NAME`. A value for a row counts for each token.

        `is_finite` promises that all are, which saves looking.
        """
        values = as_float(values.detach())
        counts = self.lengths
        tokens = self.lengths if values.shape[-1] == 1 else self.float_mask
        if not is_finite and not (values.is_cpu and values.sum().isfinite()):
            tokens = counts = tokens * values.isfinite()
            values = values.nan_to_num(0.0, 0.0, 0.0)
        self.accumulator.add_product(f"mean/{name}", values, tokens)
        self.accumulator.add(f"count/{name}", counts)


def _required(value: Tensor | None, name: str) -> Tensor:
    if value is None:
        raise TimError(
            f"batch.{name} is not available here. Register the correction with needs_policy=True, "
            f"and if you call correct() yourself, pass {name}=."
        )
    return value
