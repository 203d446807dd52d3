"""Feeds and checks veRL's replaying routers in a Megatron backend.

veRL's own way to lay routes out waits for the device in each layer and for each row, and knows only packed rows.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter
from tensordict import TensorDict
from torch import Tensor
from torch.nn import Module
from verl.models.mcore.util import preprocess_bshd_engine, preprocess_thd_engine
from verl.utils.device import get_device_id
from verl.utils.megatron.router_replay_patch import RouterReplayAction
from verl.utils.megatron.router_replay_utils import (
    build_r3_replay_mask,
    iter_model_routers,
)
from verl.utils.megatron_utils import unwrap_model
from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.loader import sent
from tim_adapters.verl.actor.routes import ROUTES, read_routes
from tim_adapters.verl.actor.stock import set_until_undone
from tim_adapters.verl.compat import MEGATRON_BACKEND, MEGATRON_REPLAY
from tim_adapters.verl.settings.megatron import require_layout
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout

_MEGATRON = "actor_rollout_ref.actor.megatron"
_REPLAY_FLAGS = ("enable_routing_replay", "moe_enable_routing_replay")


class Replay:
    """Every pass of `backend` replays the batch's routes or fails, except the reference policy's under LoRA."""

    def __init__(self, backend: Any, layout: RouteLayout, features: Features, undo: ExitStack) -> None:
        _require_settings(backend.engine_config)
        require_layout(vars(backend.tf_config), layout)
        self._routers = {chunk: _routers(chunk, layout, features) for chunk in unwrap_model(backend.module)}
        self._layout = layout
        self._features = features
        self._backend = backend
        modules = (module for chunk in self._routers for module in chunk.modules())
        self._configs = {id(module.config): module.config for module in modules if isinstance(module, TopKRouter)}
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
        before = self._is_reference
        self._is_reference = True
        try:
            with original():
                yield
        finally:
            self._is_reference = before

    @patch(f"{MEGATRON_BACKEND}.forward_backward_batch", expects=("data", "loss_function", "forward_only"))
    def _batch(self, original: Original, data: TensorDict, loss_function: object, forward_only: bool = False) -> object:
        """`routing_replay`: switches veRL's feeding of the routers off for a pass, and leaves no routes queued."""
        assign_non_tensor(data, enable_routing_replay=False)
        self._forward_only = forward_only
        with ExitStack() as undo:
            # With these on, each layer waits for a count of its tokens, in case a route names an expert twice.
            for config, name in itertools.product(self._configs.values(), _REPLAY_FLAGS):
                if hasattr(config, name):
                    set_until_undone(config, name, False, undo)
            for router in itertools.chain(*self._routers.values()):
                undo.callback(router.end_pass)
            return original(data, loss_function, forward_only=forward_only)

    @patch(f"{MEGATRON_BACKEND}.forward_step", expects=("batch_iter", "model"))
    def _step(
        self, original: Original, batch_iter: Iterator[TensorDict], model: Module, *args: object, **kwargs: object
    ) -> object:
        """`routing_replay`: checks the routes, gives each router its own, and checks that every router replayed."""
        if self._is_reference:
            return original(batch_iter, model, *args, **kwargs)
        batch = next(batch_iter)
        tokens = sent(_tokens_of_sites(batch, self._backend))
        batch = batch.to(get_device_id())
        routes = read_routes(batch, self._layout, self._features).index_select(0, tokens.clamp(min=0))
        routes.masked_fill_(tokens[:, None, None] < 0, -1)
        routers = self._routers[unwrap_model(model)]
        for router in routers:
            router.start_forward(routes)
        del routes
        output = original(iter([batch]), model, *args, **kwargs)
        for router in routers:
            router.finish_forward(has_backward=not self._forward_only)
        return output


class _Router:
    """Wraps veRL's `RouterReplay` for one MoE layer.

    That has its action only while it chooses, since veRL's own step feeds every router that has one.
    """

    def __init__(self, layer: int, layout: RouteLayout, replay: Any, features: Features) -> None:
        self.replay = replay
        self._column = layout.moe_layers.index(layer)
        self._layer = layer
        self._dtype = torch.promote_types(layout.dtype, torch.int8)
        self._features = features
        self._action: RouterReplayAction | None = None
        self._has_replayed = self._may_be_recomputed = False
        self._rerouted: Tensor | int = 0
        self._replayed: Tensor | int = 0

    def take_counts(self) -> tuple[Tensor | int, Tensor | int]:
        counts = (self._rerouted, self._replayed)
        self._rerouted = 0
        self._replayed = 0
        return counts

    def start_forward(self, routes: Tensor) -> None:
        """The routes are shaped [sites, MoE layers, top-k]. A site with no route routes by itself."""
        own = routes[:, self._column].to(self._dtype, copy=True)
        self.replay.set_target_indices(own, replay_mask=own[:, 0] >= 0)
        self._action = RouterReplayAction.REPLAY_FORWARD

    def finish_forward(self, has_backward: bool) -> None:
        if not self._has_replayed:
            self._fail("replayed nothing in a forward pass. A fused router skips veRL's replay")
        self._action = RouterReplayAction.REPLAY_BACKWARD
        if not (has_backward and self._may_be_recomputed):  # veRL would keep every micro-batch's routes
            self.replay.clear_indices()
        self._has_replayed = False

    def end_pass(self) -> None:
        """This is called however the pass ended."""
        self.replay.clear_indices()
        self._action = None

    def _fail(self, problem: str) -> None:
        message = f"routing_replay is on, but the router of layer {self._layer} {problem}. Switch that or replay off"
        self._features.fail(ROUTES, TimError(message))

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
        is_recompute = self._action == RouterReplayAction.REPLAY_BACKWARD
        is_forward = self._action == RouterReplayAction.REPLAY_FORWARD
        if is_recompute:
            given = next(iter(replay.replay_backward_list), None)
        else:
            given = replay.target_topk_idx
        if is_forward:  # Megatron's checkpoints first run without gradients
            self._may_be_recomputed = not torch.is_grad_enabled()
        if is_recompute and given is None:
            self._fail("was recomputed more often than veRL has routes for, as under two levels of recompute")
        elif given is not None and len(given) != len(scores):
            self._fail(f"saw {len(scores)} tokens, where routes are laid out for {len(given)}")
            if is_recompute:
                del replay.replay_backward_list[0], replay.replay_backward_mask_list[0]
            return own
        with ExitStack() as undo:
            set_until_undone(replay, "router_replay_action", self._action, undo)
            weights, experts = original(scores, topk, num_groups, group_topk, lambda *_, **__: own)
        if is_forward and given is not None:
            self._has_replayed = True
            self._replayed += replay.target_replay_mask.sum()
            self._rerouted += (experts.sort().values != own[1].sort().values).any(-1).sum()
        return weights, experts


def _tokens_of_sites(batch: TensorDict, backend: Any) -> Tensor:
    """Returns the token at each of this rank's sites, counted through all rows, or -1 where none is replayed.

    veRL packs or pads the tokens' numbers as it will the tokens, and does so on the host, where the batch still is.
    """
    config = backend.tf_config
    ids = batch["input_ids"]
    is_replayed = build_r3_replay_mask(ids, batch["response_mask"]).values()
    from_one = torch.arange(1, len(is_replayed) + 1, device=ids.device) * is_replayed  # veRL pads with 0
    numbers = torch.nested.nested_tensor_from_jagged(from_one, ids.offsets())
    pads_for_fp8 = config.fp8 in ("e4m3", "hybrid")
    if backend.engine_config.use_remove_padding:
        is_contiguous = getattr(config, "experimental_attention_variant", None) == "dsv4_hybrid"
        laid, _, _ = preprocess_thd_engine(
            numbers,
            use_fp8_padding=pads_for_fp8,
            local_cp_size=get_non_tensor_data(batch, "local_cp_size", None),
            min_local_rows=config.csa_window_size if is_contiguous else None,
            cp_layout="contiguous" if is_contiguous else "zigzag",
        )
    else:
        width = get_non_tensor_data(batch, "forced_max_seqlen", None)
        laid, _, _ = preprocess_bshd_engine(numbers, use_fp8_padding=pads_for_fp8, forced_max_seqlen=width)
    # Routers see their sites by position and then by row, and sequence parallelism splits the positions.
    parts = laid.T.chunk(parallel_state.get_tensor_model_parallel_world_size())
    return parts[parallel_state.get_tensor_model_parallel_rank()].flatten() - 1


def _routers(chunk: Any, layout: RouteLayout, features: Features) -> list[_Router]:
    text_model = getattr(chunk, "language_model", chunk)
    # No engine records the routes of multi-token prediction, and veRL would give its routers the first layers'.
    for module in getattr(text_model, "mtp", Module()).modules():
        if isinstance(module, TopKRouter):
            module.router_replay = None
    found = [(number - 1, replay) for number, replay in iter_model_routers(chunk)]
    held = [layer.layer_number - 1 for layer in text_model.decoder.layers]
    expected = [layer for layer in held if layer in layout.moe_layers]
    layers = [layer for layer, _ in found]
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
