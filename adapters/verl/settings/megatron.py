"""What Megatron's transformer config rules out. Start-up reads the launch and the bridge; a worker, its model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tim_adapters.verl import compat
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout
from tim_plugin.hf.types import ModelConfig

Transformer = Mapping[str, Any]
_OVERRIDES = "actor.megatron.override_transformer_config"
_ROUTES = "routing_replay"
_HEAD = "fp32_lm_head"
_MATCH = "match_quantization"


class _Conflict(NamedTuple):
    features: tuple[str, ...]
    key: str
    reason: str
    applies: Callable[[Any], object] = bool


_GRAPHS = "since a CUDA graph replays its kernels without the Python around them"
_CONFLICTS = (
    _Conflict((_ROUTES,), "moe_expert_capacity_factor", "which drops replayed experts"),
    _Conflict(
        (_ROUTES,),
        "moe_router_load_balancing_type",
        "whose router skips veRL's replay",
        lambda kinds: "sinkhorn" in kinds,
    ),
    _Conflict(
        (_ROUTES,),
        "moe_router_score_function",
        "which veRL's replaying router does not have",
        lambda name: name not in ("softmax", "sigmoid"),
    ),
    _Conflict((_ROUTES,), "moe_n_hash_layers", "whose routers veRL does not replay"),
    _Conflict((_ROUTES, _MATCH), "cuda_graph_impl", _GRAPHS, lambda name: name != "none"),
    _Conflict((_ROUTES, _MATCH), "enable_cuda_graph", _GRAPHS),
    _Conflict((_ROUTES, _MATCH), "external_cuda_graph", _GRAPHS),
    _Conflict((_HEAD,), "defer_embedding_wgrad_compute", "which needs the stock head's buffers"),
    _Conflict((_HEAD,), "fp8_output_proj", "under which the head is Transformer Engine's, in MXFP8"),
    _Conflict((_MATCH,), "attention_output_gate", "which Megatron fuses into the attention's projection"),
    _Conflict((_MATCH,), "gated_linear_unit", "since it expects a gate in each MLP", lambda is_gated: not is_gated),
)


def require_supported(feature: str, transformer: Transformer) -> None:
    """A key that `transformer` lacks is taken to be harmless."""
    for conflict in _CONFLICTS:
        value = transformer.get(conflict.key)
        if feature in conflict.features and value is not None and conflict.applies(value):
            raise _refusal(feature, f"Megatron's {conflict.key}={value}, {conflict.reason}")
    is_split = (transformer.get("tensor_model_parallel_size") or 1) > 1
    if feature == _ROUTES and is_split and not transformer.get("sequence_parallel"):
        what = "tensor parallelism unless sequence_parallel=True, since veRL always splits the routes over those ranks"
        raise _refusal(feature, what)


def require_layout(transformer: Transformer, layout: RouteLayout) -> None:
    """veRL finds a router's column of the routes by counting MoE layers in `moe_layer_freq`."""
    pattern = transformer["moe_layer_freq"]
    layers = transformer["num_layers"]
    if isinstance(pattern, int):
        pattern = [layer % pattern == 0 for layer in range(layers)]
    moe_layers = tuple(layer for layer, has_experts in enumerate(pattern) if has_experts == 1)
    found = RouteLayout(moe_layers, layers, transformer["num_moe_experts"], transformer["moe_router_topk"])
    if found != layout:
        raise _refusal(_ROUTES, f"Megatron's config, where veRL finds {found} and the engine's routes have {layout}")


def from_launch(launch: Launch) -> Transformer:
    """Returns what the launch itself says."""
    keys = ("tensor_model_parallel_size", "sequence_parallel")
    return {**{key: launch.get(f"actor.megatron.{key}") for key in keys}, **(launch.get(_OVERRIDES) or {})}


def from_bridge(launch: Launch, config: ModelConfig, layout: RouteLayout) -> Transformer:
    """Returns the transformer config of a model with experts, as the workers will build it."""
    model: Transformer
    try:
        model = compat.bridge_settings(launch.config)
    except Exception:  # the bridge and Transformer Engine may load only where there is a GPU
        model = _as_bridges_map(config.get_text_config(), layout)
    return {**model, **from_launch(launch)}


def _as_bridges_map(config: ModelConfig, layout: RouteLayout) -> Transformer:
    """It works without the bridge.

    Every bridge's `moe_layer_freq` tells of leading dense layers, but not all of others.
    """
    return {
        "num_layers": layout.layers,
        "moe_layer_freq": [layer >= layout.moe_layers[0] for layer in range(layout.layers)],
        "num_moe_experts": layout.experts,
        "moe_router_topk": layout.top_k,
        "moe_router_score_function": getattr(config, "scoring_func", None),
    }


def _refusal(feature: str, what: str) -> TimError:
    return TimError(
        f"tim.{feature} does not work with {what}. Change that in {ROOT}.actor.megatron, or set ++tim.{feature}=false"
    )
