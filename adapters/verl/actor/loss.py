"""Wraps the actor's loss function: veRL's own runs inside, with our weights if there are any."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, get_policy_loss_fn, register_policy_loss
from verl.workers.config import ActorConfig

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.entropy import detach_if_only_logged
from tim_adapters.verl.actor.responses import Responses
from tim_adapters.verl.compat import actor_worker
from tim_adapters.verl.fields import BASELINES_FIELD, CENTERED_LOSS, CENTRE_FIELDS, ROW_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.settings.conflicts import loss_options
from tim_plugin import Batch, TimConfig, TimError
from tim_plugin.config import parse_config
from tim_plugin.corrections.registry import LOSSES
from tim_plugin.corrections.score_centering import Centre, centered_losses
from tim_plugin.data.accumulator import Sums
from tim_plugin.data.batch import clean
from tim_plugin.failures import Failures
from tim_plugin.log import Throttle, logger
from tim_plugin.step.policy import PolicyStage

_NO_WEIGHTS = (
    f"a batch has reached the loss without the field {WEIGHTS_FIELD}, so the recipe would have no effect. The trainer "
    "has to update the actor through its base class's `_update_actor`, and for V1 `_compute_advantage`"
)


class Report(NamedTuple):
    """What one rank saw during an update."""

    sums: Sums
    first_log_probs: dict[int, Tensor]
    seconds: float
    errors: int


class CorrectedLoss:
    """Unless a named feature rewrites the loss, veRL's gets its inputs as they came, NaN included."""

    def __init__(
        self, inner: Callable[..., object], tim: TimConfig, actor_config: DictConfig, distills: bool = False
    ) -> None:
        self._inner = inner
        self._distills = distills
        self._bypass = tim.bypass
        self._changes_head = tim.fp32_lm_head or tim.exact
        self._may_skip_recompute = tim.bypass or tim.exact
        low, high = (actor_config.get(f"clip_ratio_{side}") for side in ("low", "high"))
        low, high = (actor_config.clip_ratio if clip is None else clip for clip in (low, high))
        self._stage = PolicyStage(tim, clip_range=(1 - low, 1 + high))
        self._batch: Batch | None = None
        self._first_log_probs: dict[int, Tensor] = {}
        self._seconds = 0.0
        self._failures = Failures("The plugin")
        self._throttle = Throttle()

        mode = actor_config.policy_loss.get("loss_mode", "vanilla")
        self._centres = mode == CENTERED_LOSS
        self._centre = list[Tensor]()
        self._token_loss: Callable[[Batch], Tensor]
        if self._centres:
            self._token_loss = lambda batch: centered_losses(batch, Centre(*self._centre), tim.corrections.get("tis"))
        elif mode in LOSSES:
            self._token_loss = functools.partial(LOSSES[mode], options=loss_options(tim, mode))
        self._needs_weights = tim.rewrites_loss
        self._expects_weights = bool(tim.corrections)
        self._rewrites = tim.rewrites_loss or mode in LOSSES
        if self._centres or mode in LOSSES:
            register_policy_loss(mode)(self._registered_loss)
        get_policy_loss_fn(mode)  # an unknown name fails now, and not after the first rollout

    def __call__(self, model_output: Any = None, data: TensorDict = None, **kwargs: object) -> object:
        if model_output is None:  # distillation also calls the loss as a logits processor
            return self._inner(data=data, **kwargs)
        started = time.perf_counter()
        try:
            if "log_probs" not in model_output:  # top-k distillation alone does not compute θ
                weights = Responses(data).field(WEIGHTS_FIELD) if WEIGHTS_FIELD in data else None
            elif self._rewrites:
                model_output, data, weights = self._rewritten(model_output, data)
            else:
                responses = functools.cache(functools.partial(Responses, data))
                with self._failures.contained("a micro-batch is not measured"), torch.no_grad():
                    self._measure(model_output, data, responses())
                weights = None
                with self._failures.contained("a micro-batch is not weighted"):
                    if WEIGHTS_FIELD in data:
                        weights = responses().field(WEIGHTS_FIELD)
                        data = _with_weights(data, weights, responses())
                    elif self._expects_weights and self._throttle.is_due(WEIGHTS_FIELD):
                        logger.warning("A batch has reached the loss with no weights, and is trained uncorrected.")
            if self._changes_head:
                model_output = detach_if_only_logged(self._inner, model_output)
            self._seconds += time.perf_counter() - started
            return self._weighted(weights, model_output=model_output, data=data, **kwargs)
        finally:
            self._batch = None
            self._centre = []

    def _measure(
        self, model_output: Any, data: TensorDict, responses: Responses
    ) -> tuple[Batch, Tensor, dict[str, Tensor]]:
        """Runs the policy stage. Returns its batch, the final weights, and the fields that it read, padded."""
        fields = ["response_mask", "rollout_log_probs", "old_log_probs", "advantages"]
        padded = {name: responses.field(name) for name in fields}
        log_probs = responses.scores(model_output["log_probs"])
        unmeasured = self._may_skip_recompute and ROW_FIELD in data
        if unmeasured and len(self._first_log_probs) < data["global_batch_size"] // data["dp_size"]:
            self._first_log_probs.update(zip(data[ROW_FIELD].flatten().tolist(), log_probs.detach(), strict=True))
        if BASELINES_FIELD in data:
            self._stage.baselines = json.loads(data[BASELINES_FIELD])
        if self._rewrites and WEIGHTS_FIELD in data:
            given = responses.field(WEIGHTS_FIELD)
        else:
            given = None
        if given is None and self._needs_weights:
            raise TimError(_NO_WEIGHTS)
        batch, weights = self._stage(
            padded["response_mask"] if given is None else given,
            rollout_log_probs=padded["rollout_log_probs"],
            old_log_probs=padded["rollout_log_probs" if self._bypass else "old_log_probs"],
            mask=padded["response_mask"],
            advantages=padded["advantages"],
            log_probs=log_probs,
        )
        return batch, weights, padded

    def _rewritten(self, model_output: Any, data: TensorDict) -> tuple[Any, TensorDict, Tensor]:
        """Returns the loss's inputs with finite log-probs and the final weights, and those weights."""
        responses = Responses(data)
        self._batch, weights, padded = self._measure(model_output, data, responses)
        if self._centres:
            self._centre = [responses.scores(model_output[name]) for name in CENTRE_FIELDS]
        data = _with_weights(data, weights, responses)
        # In its own dtype, so that clean inputs give the very numbers that veRL alone would.
        old = padded["rollout_log_probs" if self._bypass else "old_log_probs"]
        data["old_log_probs"] = self._batch.old_log_probs.to(old.dtype)
        # A sampled token's NaN stays, for veRL to skip the update.
        data["advantages"] = padded["advantages"].where(padded["response_mask"].bool(), 0.0)
        finite, _ = clean(_packed(model_output["log_probs"]))
        return {**model_output, "log_probs": _like(model_output["log_probs"], finite)}, data, weights

    def _weighted(self, weights: Tensor | None, **kwargs: object) -> object:
        if weights is None or not self._distills:
            return self._inner(**kwargs)
        with _weigh_distillation.applied(weights):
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
        report = Report(self._stage.drain(), first, self._seconds, self._failures.take_count())
        self._first_log_probs = {}
        self._seconds = 0.0
        return report


@patch("verl.trainer.distillation.losses:agg_loss", expects=("loss_mat",))
def _weigh_distillation(weights: Tensor, original: Original, loss_mat: Tensor, **kwargs: object) -> Tensor:
    """Under distillation: the supervised loss takes the corrections' weights, as the policy-gradient one does."""
    return original(loss_mat=torch.where(weights > 0, loss_mat, 0.0) * weights, **kwargs)


def _with_weights(data: TensorDict, weights: Tensor, responses: Responses) -> TensorDict:
    if "rollout_is_weights" in data:  # veRL's own, which are NaN where we have dropped the token
        weights = weights * responses.field("rollout_is_weights").nan_to_num(0.0)
    return data.copy().update({"rollout_is_weights": weights})


def _packed(values: Any) -> Tensor:
    return values.values() if values.is_nested else values


def _unpadded(values: Tensor) -> Tensor:
    """Returns a copy of one row without the zeros at its end, which the driver puts back."""
    filled = values.nonzero()
    return values[: int(filled[-1]) + 1 if len(filled) else 0].clone()


def _like(original: Any, values: Tensor) -> Tensor:
    values = values.to(original.dtype)
    if not original.is_nested:
        return values
    return torch.nested.nested_tensor_from_jagged(values, original.offsets())


def install(process: object, block: object) -> None:
    worker = actor_worker(process)
    inner = worker.actor.loss_fn
    if isinstance(inner, CorrectedLoss):
        inner = inner._inner
    worker.set_loss_fn(CorrectedLoss(inner, parse_config(block), worker.config.actor, worker.distillation_enabled))


def drain(process: object) -> Report | None:
    """Returns None on the ranks that only repeat another's tokens, under tensor, pipeline or sequence parallelism."""
    actor = actor_worker(process).actor
    if not isinstance(actor.loss_fn, CorrectedLoss):  # `install` failed on this rank
        return None
    report = actor.loss_fn.drain()
    return report if actor.engine.is_mp_src_rank_with_outputs() else None
