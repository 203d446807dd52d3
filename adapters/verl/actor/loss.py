"""Wraps the actor's loss function: veRL's own runs inside, on finite inputs and with our weights."""

import functools
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, get_policy_loss_fn, register_policy_loss
from verl.workers.config import ActorConfig
from verl.workers.utils.padding import no_padding_2_padding

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.entropy import detach_if_only_logged
from tim_adapters.verl.compat import actor_worker
from tim_adapters.verl.fields import CENTERED_LOSS, CENTRE_FIELDS, ROW_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.settings.conflicts import loss_options
from tim_plugin import Batch, TimConfig
from tim_plugin.config import parse_config
from tim_plugin.corrections.registry import LOSSES
from tim_plugin.corrections.score_centering import Centre, centered_losses
from tim_plugin.data.batch import clean
from tim_plugin.data.tally import Sums
from tim_plugin.step.policy import PolicyStage


class Report(NamedTuple):
    """What one rank saw during an update."""

    sums: Sums
    first_log_probs: dict[int, Tensor]
    seconds: float


class CorrectedLoss:
    def __init__(
        self, inner: Callable[..., object], tim: TimConfig, actor_config: DictConfig, distills: bool = False
    ) -> None:
        self._inner, self._distills = inner, distills
        self._bypass = tim.bypass
        self._changes_head = tim.fp32_lm_head or tim.exact
        self._may_skip_recompute = tim.bypass or tim.exact
        low, high = (actor_config.get(f"clip_ratio_{side}") for side in ("low", "high"))
        low, high = (actor_config.clip_ratio if clip is None else clip for clip in (low, high))
        self._stage = PolicyStage(tim, clip_range=(1 - low, 1 + high))
        self._batch: Batch | None = None
        self._first_log_probs: dict[int, Tensor] = {}
        self._seconds = 0.0

        mode = actor_config.policy_loss.get("loss_mode", "vanilla")
        self._centres, self._centre = mode == CENTERED_LOSS, list[Tensor]()
        self._token_loss: Callable[[Batch], Tensor]
        if self._centres:
            self._token_loss = lambda batch: centered_losses(batch, Centre(*self._centre), tim.corrections.get("tis"))
        elif mode in LOSSES:
            self._token_loss = functools.partial(LOSSES[mode], options=loss_options(tim, mode))
        if self._centres or mode in LOSSES:
            register_policy_loss(mode)(self._registered_loss)
        get_policy_loss_fn(mode)  # an unknown name fails now, and not after the first rollout

    def __call__(self, model_output: Any = None, data: TensorDict = None, **kwargs: object) -> object:
        if model_output is None:  # distillation also calls the loss as a logits processor
            return self._inner(data=data, **kwargs)
        if "log_probs" not in model_output:  # top-k distillation alone does not compute θ
            weights = data.select(WEIGHTS_FIELD).to_padded_tensor()[WEIGHTS_FIELD]
            return self._weighted(weights, model_output=model_output, data=data, **kwargs)
        started = time.perf_counter()
        fields = ["response_mask", "rollout_log_probs", "old_log_probs", "advantages", WEIGHTS_FIELD]
        padded = data.select(*fields, "rollout_is_weights", strict=False).to_padded_tensor()
        packed = model_output["log_probs"]
        packed = packed.values() if packed.is_nested else packed
        log_probs = no_padding_2_padding(packed, data)
        unmeasured = self._may_skip_recompute and ROW_FIELD in data
        if unmeasured and len(self._first_log_probs) < data["global_batch_size"] // data["dp_size"]:
            self._first_log_probs.update(zip(data[ROW_FIELD].flatten().tolist(), log_probs.detach(), strict=True))

        old = padded["rollout_log_probs" if self._bypass else "old_log_probs"]
        self._batch, weights = self._stage(
            padded[WEIGHTS_FIELD],
            rollout_log_probs=padded["rollout_log_probs"],
            old_log_probs=old,
            mask=padded["response_mask"],
            advantages=padded["advantages"],
            log_probs=log_probs,
        )
        if self._centres:
            self._centre = [no_padding_2_padding(model_output[name], data) for name in CENTRE_FIELDS]
        both = weights
        if "rollout_is_weights" in padded:  # veRL's own, which are NaN where we have dropped the token
            both = weights * padded["rollout_is_weights"].nan_to_num(0.0)

        # In their own dtypes, so that clean inputs give the very numbers that veRL alone would.
        data = data.copy().update(
            {
                "old_log_probs": self._batch.old_log_probs.to(old.dtype),
                "advantages": self._batch.advantages.to(padded["advantages"].dtype),
                "rollout_is_weights": both,
            }
        )
        model_output = {**model_output, "log_probs": _like(model_output["log_probs"], clean(packed)[0])}
        if self._changes_head:
            model_output = detach_if_only_logged(self._inner, model_output)
        self._seconds += time.perf_counter() - started
        try:
            return self._weighted(weights, model_output=model_output, data=data, **kwargs)
        finally:
            self._batch, self._centre = None, []

    def _weighted(self, weights: Tensor, **kwargs: object) -> object:
        with _weigh_distillation.applied(weights) if self._distills else nullcontext():
            return self._inner(**kwargs)

    def _registered_loss(
        self, response_mask: Tensor, loss_agg_mode: str, config: ActorConfig, rollout_is_weights: Tensor, **_: object
    ) -> tuple[Tensor, dict[str, float]]:
        assert self._batch is not None
        losses = self._token_loss(self._batch)
        weighted = torch.where(rollout_is_weights > 0, losses, 0.0) * rollout_is_weights
        return agg_loss(weighted, response_mask, loss_agg_mode, **config.global_batch_info), {}

    def drain(self) -> Report:
        first = {row: _unpadded(values.float().cpu()) for row, values in self._first_log_probs.items()}
        report = Report(self._stage.drain(), first, self._seconds)
        self._first_log_probs, self._seconds = {}, 0.0
        return report


@patch("verl.trainer.distillation.losses:agg_loss", expects=("loss_mat",))
def _weigh_distillation(weights: Tensor, original: Original, loss_mat: Tensor, **kwargs: object) -> Tensor:
    """Under distillation: the supervised loss takes the corrections' weights, as the policy-gradient one does."""
    return original(loss_mat=torch.where(weights > 0, loss_mat, 0.0) * weights, **kwargs)


def _unpadded(values: Tensor) -> Tensor:
    """A copy of one row without the zeros at its end, which the driver puts back."""
    filled = values.nonzero()
    return values[: int(filled[-1]) + 1 if len(filled) else 0].clone()


def _like(original: Any, values: Tensor) -> Tensor:
    values = values.to(original.dtype)
    return torch.nested.nested_tensor_from_jagged(values, original.offsets()) if original.is_nested else values


def install(process: object, block: object) -> None:
    worker = actor_worker(process)
    inner, tim = worker.actor.loss_fn, parse_config(block)
    worker.set_loss_fn(CorrectedLoss(inner, tim, worker.config.actor, worker.distillation_enabled))


def drain(process: object) -> Report | None:
    """None on the ranks that only repeat another's tokens, under tensor, pipeline or sequence parallelism."""
    actor = actor_worker(process).actor
    report = actor.loss_fn.drain()
    return report if actor.engine.is_mp_src_rank_with_outputs() else None
