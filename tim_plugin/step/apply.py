"""Runs the configured corrections over a batch: first those that need only d, then those that need θ."""

import warnings
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.corrections import BUILT_IN
from tim_plugin.corrections.registry import Method, Options
from tim_plugin.data.batch import Batch, as_float, below, clean
from tim_plugin.data.tally import Sums, Tally
from tim_plugin.errors import TimError, TimWarning
from tim_plugin.step import health, metrics

MeanOver = Literal["tokens", "sequences"]
# On a CPU, this many tokens at a time keep the temporaries in the cache, and the calls few.
_CHUNK_TOKENS = 1 << 19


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
        """The factor on a policy loss that is a mean over tokens or sequences. 1 unless `denominator: kept`."""
        kept = self.sums[f"{mean_over}_before_policy"]
        return self.sums[f"offered_{mean_over}"] / kept if self.denominator == "kept" and kept else 1.0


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
    on_policy: Tensor | None = None,
) -> Result:
    """`correct` without its warnings. With no `log_probs`, the corrections that need θ are left to the caller.

    With no `old`, this batch is under bypass.
    `on_policy` marks the tokens that the trainer's current weights sampled; by default, all.
    """
    if isinstance(advantages, Tensor) and isinstance(mask, Tensor) and advantages.shape == (*mask.shape[:1], 1):
        advantages = advantages.expand(mask.shape)
    _check_shapes(mask=mask, rollout_log_probs=rollout, old_log_probs=old, advantages=advantages, log_probs=log_probs)
    before = config.active_corrections(needs_policy=False)
    during = config.active_corrections(needs_policy=True) if log_probs is not None else []
    trainer = log_probs if old is None else old
    source = rollout if config.bypass or old is None else old

    tally = Tally()
    weights = torch.empty(mask.shape, dtype=torch.float32, device=mask.device)
    keep = torch.empty_like(weights, dtype=torch.bool)
    chunked = mask.device.type == "cpu" and all(method.rowwise for method, _ in before + during)
    step = max(1, _CHUNK_TOKENS // mask.shape[1]) if chunked else len(mask)

    for start in range(0, len(mask), step):
        rows = slice(start, start + step)

        def view(old: Tensor, rows: slice = rows, **policy: Tensor | None) -> Batch:
            given = {name: values[rows] for name, values in policy.items() if values is not None}
            return Batch(
                rollout_log_probs=rollout[rows], old_log_probs=old[rows], mask=mask[rows], tally=tally, **given
            )

        batch = view(rollout if trainer is None else trainer)
        metrics.tally_inputs(batch, trainer_side=trainer is not None)
        if trainer is not None:
            metrics.tally_mismatch(batch, None if on_policy is None else on_policy[rows])
        if source is not trainer and trainer is not None:
            batch = view(source)

        factor = weigh(before, batch, batch.float_mask)
        kept: Tensor | None = metrics.tally_kept_before_policy(batch, factor)
        if log_probs is not None:
            batch = view(source, advantages=advantages, log_probs=log_probs)
            factor, kept = weigh(during, batch, factor * batch.float_mask), None
            metrics.tally_policy(batch, with_advantages=advantages is not None)
        metrics.tally_weights(batch, factor, kept)
        weights[rows] = factor
        keep[rows] = weights[rows]

    sums = tally.read()
    health.refuse_bad_input(sums)
    # Fresh memory is the dearest part of a large batch, so a clean input is not copied.
    anchor = clean(source)[0] if sums.get("unusable_max") else as_float(source.detach())
    return Result(weights, keep, anchor, sums, config.denominator)


@torch.no_grad()
def weigh(corrections: list[tuple[Method, Options]], batch: Batch, weights: Tensor) -> Tensor:
    """`weights` times every correction's. Each correction sees the original mask."""
    for method, options in corrections:
        factor = as_float(method(batch, options))
        if method.function not in BUILT_IN:
            # A user's function may divide by an empty row's length; that is harmless outside the mask.
            usable = factor.nan_to_num(0.0, 0.0, 0.0).clamp_(min=0)
            batch.tally.add(f"{health.BAD_WEIGHTS}{method.name}", (usable != factor) * batch.float_mask)
            factor = usable
        batch.log_mean(f"{method.name}/dropped_token_ratio", below(factor, torch.finfo(torch.float32).tiny))
        weights = weights * factor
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
