"""Switches alignment on in one of veRL's Megatron backends."""

from dataclasses import dataclass
from typing import Any

from tim_adapters.verl.actor.draws import MetadataReader
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.megatron_draws import read_draws
from tim_adapters.verl.actor.megatron_head import use_fp32_head
from tim_adapters.verl.actor.megatron_quantized import match_quantization
from tim_adapters.verl.actor.megatron_routes import Replay
from tim_adapters.verl.settings.megatron import require_supported
from tim_plugin import TimConfig, TimError
from tim_plugin.data.routes import RouteLayout
from tim_plugin.hf.quantization import Scheme


@dataclass(frozen=True)
class Handle:
    replay: Replay | None

    def drain(self) -> dict[str, float]:
        """Returns this rank's counts of sites since the last call. Empty for a backend that does not replay."""
        return {} if self.replay is None else self.replay.drain()


def install(
    backend: Any,
    tim: TimConfig,
    layout: RouteLayout | None,
    *,
    is_reference: bool,
    sets: bool = False,
    scheme: Scheme | None = None,
    features: Features | None = None,
) -> Handle:
    """Patch an initialised `MegatronEngineWithLMHead`. Others in the process stay as they are."""
    features = features or Features()
    transformer = vars(backend.tf_config)
    if scheme:
        with features.starting("match_quantization") as undo:
            require_supported("match_quantization", transformer)
            match_quantization(backend, scheme, undo)
    if tim.fp32_router and not (backend.tf_config.num_moe_experts and backend.tf_config.moe_router_dtype):
        raise TimError("fp32_router is on, but Megatron's model has no routers with a moe_router_dtype. Switch it off")
    if sets or tim.score_centering:  # first, so that the head's check comes to lie around it
        read_draws(backend, MetadataReader.of(tim, sets, backend, features), features)
    if tim.fp32_lm_head:
        with features.starting("fp32_lm_head") as undo:
            require_supported("fp32_lm_head", transformer)
            use_fp32_head(backend, features, undo)
    if tim.routing_replay and not is_reference:
        with features.starting("routing_replay") as undo:
            require_supported("routing_replay", transformer)
            if layout is None:
                raise TimError("routing_replay is on, but the model has no MoE layers. Switch it off")
            return Handle(Replay(backend, layout, features, undo))
    return Handle(None)
