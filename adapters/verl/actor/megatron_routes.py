"""Mends and checks veRL's routing replay in a Megatron backend. veRL still shards the routes and queues them."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.transformer.moe.router import TopKRouter
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module
from verl.models.mcore.util import preprocess_bshd_engine
from verl.utils.megatron.router_replay_patch import RouterReplayAction
from verl.utils.megatron.router_replay_utils import (
    build_r3_replay_mask,
    iter_model_routers,
)
from verl.utils.megatron_utils import unwrap_model
from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.routes import ROUTES, read_routes
from tim_adapters.verl.compat import MEGATRON_BACKEND, MEGATRON_REPLAY
from tim_adapters.verl.settings.megatron import require_layout
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout

_MEGATRON = "actor_rollout_ref.actor.megatron"


class Replay:
    """Every pass of `backend` replays the batch's routes or fails, except the reference policy's under LoRA."""

    def __init__(self, backend: Any, layout: RouteLayout, features: Features, undo: ExitStack) -> None:
        _require_settings(backend.engine_config)
        require_layout(vars(backend.tf_config), layout)
        self._routers = {chunk: _routers(chunk, layout, features) for chunk in unwrap_model(backend.module)}
        self._layout = layout
        self._features = features
        self._config = backend.tf_config
        self._is_packed = backend.engine_config.use_remove_padding
        self._is_reference = self._forward_only = False
        for router in itertools.chain(*self._routers.values()):
            features.attach(router, router.replay, undo)
        features.attach(self, backend, undo)

    def drain(self) -> dict[str, float]:
        counts = [router.take_counts() for routers in self._routers.values() for router in routers]
        rerouted, replayed = (float(sum(pair[side] for pair in counts)) for side in range(2))
        return {"rerouted_sites": rerouted, "replayed_sites": replayed}

    @patch(f"{MEGATRON_BACKEND}.disable_adapter", expects=())
    @contextmanager
    def _as_reference(self, original: Original) -> Iterator[None]:
        """`routing_replay`: the reference policy under LoRA routes by itself, though veRL asks for replay."""
        before, self._is_reference = self._is_reference, True
        try:
            with original():
                yield
        finally:
            self._is_reference = before

    @patch(f"{MEGATRON_BACKEND}.forward_backward_batch", expects=("data", "loss_function", "forward_only"))
    def _batch(self, original: Original, data: TensorDict, loss_function: object, forward_only: bool = False) -> object:
        """`routing_replay`: asks for replay in every pass, and drops what a failed pass has left queued."""
        for router in itertools.chain(*self._routers.values()):
            router.replay.clear_indices()
            router.replay.clear_router_replay_action()
        assign_non_tensor(data, enable_routing_replay=not self._is_reference)
        self._forward_only = forward_only
        return original(data, loss_function, forward_only=forward_only)

    @patch(f"{MEGATRON_BACKEND}.prepare_model_inputs", expects=("batch",))
    def _inputs(self, original: Original, batch: TensorDict) -> object:
        """`routing_replay`: checks the routes, and pads them where the tokens are padded, as veRL does not."""
        if self._is_reference:
            return original(batch)
        batch = batch.copy()
        routes = read_routes(batch, self._layout, self._features)
        batch["routed_experts"] = torch.nested.nested_tensor_from_jagged(routes, batch["input_ids"].offsets())
        if not self._is_packed:
            routes = _padded_routes(batch, self._config)
            for router in itertools.chain(*self._routers.values()):
                router.padded_routes = routes[:, router.column]
        return original(batch)

    @patch(f"{MEGATRON_BACKEND}.forward_step", expects=("batch_iter", "model"))
    def _step(self, original: Original, batch_iter: object, model: Module, *args: object, **kwargs: object) -> object:
        """`routing_replay`: checks that every router replayed."""
        output = original(batch_iter, model, *args, **kwargs)
        if not self._is_reference:
            for router in self._routers[unwrap_model(model)]:
                router.finish_forward(has_backward=not self._forward_only)
        return output


class _Router:
    """Wraps veRL's `RouterReplay` for one MoE layer."""

    def __init__(self, layer: int, layout: RouteLayout, replay: Any, features: Features) -> None:
        self.replay = replay
        self.column = layout.moe_layers.index(layer)
        self.padded_routes: Tensor | None = None
        self._layer = layer
        self._dtype = torch.promote_types(layout.dtype, torch.int8)
        self._features = features
        self._has_replayed = self._may_be_recomputed = False
        self._rerouted: Tensor | int = 0
        self._replayed: Tensor | int = 0

    def take_counts(self) -> tuple[Tensor | int, Tensor | int]:
        counts, self._rerouted, self._replayed = (self._rerouted, self._replayed), 0, 0
        return counts

    def finish_forward(self, has_backward: bool) -> None:
        if not self._has_replayed:
            self._fail(
                "replayed nothing in a forward pass. A fused router skips veRL's replay, and building another "
                "Megatron backend with router_replay after the actor disconnects it"
            )
        if not (has_backward and self._may_be_recomputed):  # veRL would keep every micro-batch's routes
            self.replay.clear_indices()
        self._has_replayed = False

    def _fail(self, problem: str) -> None:
        message = f"routing_replay is on, but the router of layer {self._layer} {problem}. Switch that or replay off"
        self._features.fail(ROUTES, TimError(message))

    @patch(f"{MEGATRON_REPLAY}.set_target_indices", expects=("topk_indices", "replay_mask"))
    def _set_known_routes(self, original: Original, topk_indices: Tensor, replay_mask: Tensor) -> None:
        """`routing_replay`: any token with no route routes by itself, and routes are queued in a narrow type."""
        if self.padded_routes is None:
            original(topk_indices.to(self._dtype), replay_mask=replay_mask.bool() & (topk_indices[:, 0] >= 0))
        else:
            original(self.padded_routes.to(self._dtype, copy=True), replay_mask=self.padded_routes[:, 0] >= 0)
            self.padded_routes = None

    @patch(f"{MEGATRON_REPLAY}.get_replay_topk", expects=("scores", "topk", "default_compute_topk"))
    def _choose_and_count(
        self,
        original: Original,
        scores: Tensor,
        topk: int,
        num_groups: int | None = None,
        group_topk: int | None = None,
        default_compute_topk: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """`routing_replay`: counts the sites that replay changes."""
        replay = self.replay
        own = default_compute_topk(scores, topk, num_groups=num_groups, group_topk=group_topk)
        is_recompute = replay.router_replay_action == RouterReplayAction.REPLAY_BACKWARD
        is_forward = replay.router_replay_action == RouterReplayAction.REPLAY_FORWARD
        given = next(iter(replay.replay_backward_list), None) if is_recompute else replay.target_topk_idx
        if is_forward:  # Megatron's checkpoints first run without gradients
            self._may_be_recomputed = not torch.is_grad_enabled()
        if is_recompute and given is None:
            self._fail("was recomputed more often than veRL has routes for, as under two levels of recompute")
        elif given is not None and len(given) != len(scores):
            self._fail(f"saw {len(scores)} tokens, where veRL has laid out routes for {len(given)}")
            if is_recompute:
                del replay.replay_backward_list[0], replay.replay_backward_mask_list[0]
            return own
        weights, experts = original(scores, topk, num_groups, group_topk, lambda *_, **__: own)
        if is_forward and given is not None:
            self._has_replayed = True
            self._replayed += replay.target_replay_mask.sum()
            self._rerouted += (experts.sort().values != own[1].sort().values).any(-1).sum()
        return weights, experts


def _padded_routes(batch: TensorDict, config: Any) -> Tensor:
    """[this rank's sites, MoE layers, top-k], in the routers' order: by position, and then by row. -1 is no route."""
    ids = batch["input_ids"]
    routes = batch["routed_experts"].values()
    is_replayed = build_r3_replay_mask(ids, batch["response_mask"]).values()
    shifted = (routes.short() + 1) * is_replayed[:, None, None]  # veRL pads with 0
    padded, _, _ = preprocess_bshd_engine(
        torch.nested.nested_tensor_from_jagged(shifted, ids.offsets()),
        use_fp8_padding=config.fp8 in ("e4m3", "hybrid"),
        forced_max_seqlen=get_non_tensor_data(batch, "forced_max_seqlen", None),
    )
    return scatter_to_sequence_parallel_region(padded.transpose(0, 1)).flatten(0, 1) - 1


def _routers(chunk: Any, layout: RouteLayout, features: Features) -> list[_Router]:
    text_model = getattr(chunk, "language_model", chunk)
    # No engine records the routes of multi-token prediction, and veRL would give its routers the first layers'.
    for module in getattr(text_model, "mtp", Module()).modules():
        if isinstance(module, TopKRouter):
            module.router_replay = None
    found = [(number - 1, replay) for number, replay in iter_model_routers(chunk)]
    held = [layer.layer_number - 1 for layer in text_model.decoder.layers]
    expected, layers = [layer for layer in held if layer in layout.moe_layers], [layer for layer, _ in found]
    if layers != expected:
        raise TimError(
            f"this pipeline stage holds the MoE layers {expected}, but veRL can replay routes in {layers}. "
            "It needs Megatron's TopKRouter, one in each MoE layer. Switch routing_replay off for this model"
        )
    return [_Router(layer, layout, replay, features) for layer, replay in found]


def _require_settings(backend: Any) -> None:
    for is_met, need in (
        (backend.router_replay.mode == "R3", f"{_MEGATRON}.router_replay.mode=R3"),
        (not backend.pad_to_length, "pad_to_length=False, since veRL does not pad the routes"),
    ):
        if not is_met:
            raise TimError(f"routing_replay on Megatron needs {need}. Change that, or switch routing_replay off")
