"""Mends and checks veRL's routing replay in a Megatron backend. veRL still shards the routes and queues them."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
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
    align_r3_router_replay_data,
    build_r3_replay_mask,
    is_moe_layer,
    iter_model_routers,
)
from verl.utils.megatron_utils import unwrap_model
from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data

from tim_adapters.patch import Original, install_methods, patch
from tim_adapters.verl.compat import MEGATRON_BACKEND, MEGATRON_REPLAY
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout, signed

_MEGATRON = "actor_rollout_ref.actor.megatron"


class Replay:
    """Every pass of `backend` replays the batch's routes or raises, except the reference policy's under LoRA."""

    def __init__(self, backend: Any, layout: RouteLayout) -> None:
        _require_settings(backend.engine_config, backend.tf_config)
        _require_layout(backend.tf_config, layout)
        self._routers = {chunk: _routers(chunk, layout) for chunk in unwrap_model(backend.module)}
        self._layout = layout
        self._is_reference = self._forward_only = False
        self._is_packed, self._config = backend.engine_config.use_remove_padding, backend.tf_config
        install_methods(self, on=backend)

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
        """`routing_replay`: asks for replay in every pass, and refuses a batch with no routes."""
        if not self._is_reference and data.get("routed_experts", None) is None:
            raise TimError(
                "routing_replay is on, but a batch reached Megatron with no routed_experts. "
                "Have the trainer pass that field on to the actor, or switch routing_replay off"
            )
        assign_non_tensor(data, enable_routing_replay=not self._is_reference)
        self._forward_only = forward_only
        return original(data, loss_function, forward_only=forward_only)

    @patch(f"{MEGATRON_BACKEND}.prepare_model_inputs", expects=("batch",))
    def _inputs(self, original: Original, batch: TensorDict) -> object:
        """`routing_replay`: widens uint8 routes, and pads them where the tokens are padded, as veRL does not."""
        if not self._is_reference and (given := batch["routed_experts"]).dtype == torch.uint8:
            batch = batch.copy()
            batch["routed_experts"] = torch.nested.nested_tensor_from_jagged(
                signed(given.values(), self._layout), given.offsets()
            )
        if not self._is_packed and not self._is_reference:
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
                router.finish_forward(keep_routes=not self._forward_only)
        return output


class _Router:
    """Wraps veRL's `RouterReplay` for one MoE layer."""

    def __init__(self, layer: int, column: int, replay: Any) -> None:
        self._layer, self.column, self._replay = layer, column, replay
        self.padded_routes: Tensor | None = None
        self._has_replayed = False
        self._rerouted: Tensor | int = 0
        self._replayed: Tensor | int = 0
        install_methods(self, on=replay)

    def take_counts(self) -> tuple[Tensor | int, Tensor | int]:
        counts, self._rerouted, self._replayed = (self._rerouted, self._replayed), 0, 0
        return counts

    def finish_forward(self, keep_routes: bool) -> None:
        if not self._has_replayed:
            raise TimError(
                f"routing_replay is on, but the router of layer {self._layer} replayed nothing in a forward pass. "
                "Fused and Sinkhorn routers and CUDA graphs skip veRL's replay, and building another Megatron backend "
                "with router_replay after the actor disconnects it. Switch that or routing_replay off"
            )
        self._has_replayed = False
        if not keep_routes:  # veRL would hold every micro-batch's routes, in int64, for a backward pass
            self._replay.clear_indices()

    @patch(f"{MEGATRON_REPLAY}.set_target_indices", expects=("topk_indices", "replay_mask"))
    def _set_known_routes(self, original: Original, topk_indices: Tensor, replay_mask: Tensor) -> None:
        """`routing_replay`: any token with no route routes by itself, and not only padding and the last one."""
        if self.padded_routes is None:
            original(topk_indices, replay_mask=replay_mask.bool() & (topk_indices[:, 0] >= 0))
        else:
            original(self.padded_routes.long(), replay_mask=self.padded_routes[:, 0] >= 0)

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
        action = self._replay.router_replay_action
        if action == RouterReplayAction.REPLAY_BACKWARD and not self._replay.replay_backward_list:
            raise TimError(
                f"the router of layer {self._layer} was recomputed more often than veRL has routes for, and would "
                "have chosen its own experts. Use one level of activation recompute, or switch routing_replay off"
            )
        own = default_compute_topk(scores, topk, num_groups=num_groups, group_topk=group_topk)
        weights, experts = original(scores, topk, num_groups, group_topk, lambda *_, **__: own)
        if action == RouterReplayAction.REPLAY_FORWARD and self._replay.target_topk_idx is not None:
            self._has_replayed = True
            self._replayed += self._replay.target_replay_mask.sum()
            self._rerouted += (experts.sort().values != own[1].sort().values).any(-1).sum()
        return weights, experts


def _padded_routes(batch: TensorDict, config: Any) -> Tensor:
    """[this rank's sites, MoE layers, top-k], in the routers' order: by position, and then by row. -1 is no route."""
    ids = batch["input_ids"]
    routes = align_r3_router_replay_data(batch["routed_experts"], ids).values()
    is_replayed = build_r3_replay_mask(ids, batch["response_mask"]).values()
    shifted = (routes.short() + 1) * is_replayed[:, None, None]  # veRL pads with 0
    padded, _, _ = preprocess_bshd_engine(
        torch.nested.nested_tensor_from_jagged(shifted, ids.offsets()),
        use_fp8_padding=config.fp8 in ("e4m3", "hybrid"),
        forced_max_seqlen=get_non_tensor_data(batch, "forced_max_seqlen", None),
    )
    return scatter_to_sequence_parallel_region(padded.transpose(0, 1)).flatten(0, 1) - 1


def _routers(chunk: Any, layout: RouteLayout) -> list[_Router]:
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
    return [_Router(layer, layout.moe_layers.index(layer), replay) for layer, replay in found]


def _require_layout(config: Any, layout: RouteLayout) -> None:
    """veRL finds a router's column of the routes by counting MoE layers in `moe_layer_freq`."""
    moe_layers = tuple(layer for layer in range(config.num_layers) if is_moe_layer(config, layer))
    found = RouteLayout(moe_layers, config.num_layers, config.num_moe_experts, config.moe_router_topk)
    if found != layout:
        raise TimError(
            f"Megatron's model has {found}, but the rollout's routes have {layout}. "
            f"Remove what changes these from {_MEGATRON}.override_transformer_config, or switch routing_replay off"
        )


def _require_settings(backend: Any, model: Any) -> None:
    for is_met, need in (
        (backend.router_replay.mode == "R3", f"{_MEGATRON}.router_replay.mode=R3"),
        (not backend.pad_to_length, "pad_to_length=False, since veRL does not pad the routes"),
        (
            model.sequence_parallel or model.tensor_model_parallel_size == 1,
            f"{_MEGATRON}.sequence_parallel=True, since veRL always splits the routes over tensor-parallel ranks",
        ),
        (model.moe_expert_capacity_factor is None, "no moe_expert_capacity_factor, which drops replayed experts"),
    ):
        if not is_met:
            raise TimError(f"routing_replay on Megatron needs {need}. Change that, or switch routing_replay off")
