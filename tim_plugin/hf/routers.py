"""Finds a model's routers: the modules that pick experts with `topk`."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import TimError
from tim_plugin.hf.structure import is_whole_model, whole_models
from tim_plugin.hf.types import ModelConfig

_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
# Sparse attention calls topk too, on keys.
_NOT_A_ROUTER = re.compile(r"(Attention|Indexer)$")
_UNREPLAYABLE = {
    "DogeCDMoE": "its topk picks among product-key candidates, which are not expert ids",
    "PhimoeTopKRouter": "its sparse mixer picks experts without topk, and at random in training",
    "ZayaRouter": "its topk has one more choice than there are experts, which skips the layer",
}
# PEFT's modules_to_save keeps several copies of a module, of which one runs.
_PEFT_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")
SWITCH_OFF = "Switch routing_replay off"


@dataclass(frozen=True)
class Router:
    """`module.method` picks the experts of the MoE layer numbered `index`."""

    name: str
    module: nn.Module
    method: str
    index: int


@dataclass(frozen=True)
class Routers:
    model_name: str
    routers: list[Router]
    layout: RouteLayout
    backbone: nn.Module  # runs the decoder layers
    first_layer: nn.Module  # the first of them with a router


def route_layout(model: nn.Module) -> RouteLayout:
    """Returns the shape of `model`'s routes.

    A model on the meta device will do. One that cannot be replayed is refused.
    """
    return find_routers(model).layout


def find_routers(model: nn.Module) -> Routers:
    modules: dict[str, Any] = dict(model.named_modules())
    if not (wholes := whole_models(model)):
        raise TimError(f"routes need a Hugging Face model; got {type(model).__name__}")
    model_name = wholes[0].config.model_type
    config = wholes[0].config.get_text_config()
    refusal = f"the routes of {model_name} cannot be replayed"
    routers: list[Router] = []
    indices: dict[str, int] = {}
    for name, module in modules.items():
        if reason := _UNREPLAYABLE.get(type(module).__name__):
            raise TimError(f"{refusal}: {reason}. {SWITCH_OFF}")
        for method in _topk_methods(type(module)):  # type: ignore[arg-type]
            routers.append(Router(name, module, method, indices.setdefault(_PEFT_COPY.sub("", name), len(indices))))
    if not routers:
        raise TimError(f"{refusal}: it is a dense model, or its router is a fused kernel. {SWITCH_OFF}")

    sizes = {(_size(_EXPERTS, router.module, config), _size(_TOP_K, router.module, config)) for router in routers}
    experts, top_k = sizes.pop()
    if sizes or not experts or not top_k:
        raise TimError(f"{refusal}: its layers do not state one number of experts and one top-k. {SWITCH_OFF}")
    places = [match for name in indices if (match := re.match(r"(.*?)\.(\d+)(\.|$)", name))]
    if len(places) != len(indices) or len({place[1] for place in places}) != 1:
        raise TimError(f"{refusal}: its routers are not all in one stack of decoder layers. {SWITCH_OFF}")
    stack = places[0][1]
    layout = RouteLayout(tuple(int(place[2]) for place in places), len(modules[stack]), experts, top_k)
    return Routers(model_name, routers, layout, modules[stack.rpartition(".")[0]], modules[stack][layout.moe_layers[0]])


@functools.cache
def _topk_methods(cls: type) -> tuple[str, ...]:
    """Returns the methods of a class whose own code calls `topk`."""
    if is_whole_model(cls) or _NOT_A_ROUTER.search(cls.__name__):
        return ()
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    names = {
        name: getattr(inspect.unwrap(member), "__code__", member.__code__).co_names
        for name, member in members.items()
        if inspect.isfunction(member) and not name.startswith("__")
    }
    found = [name for name in names if "topk" in names[name]]
    # One that another of them calls, as to narrow the choice to some groups, is a step of that one.
    return tuple(name for name in found if not any(name in names[other] for other in found if other != name))


def _size(names: tuple[str, ...], module: nn.Module, config: ModelConfig) -> int:
    """Returns the first of `names` that the router states, or else its config, where `top_k` is a sampling setting."""
    for owner in (module, config, getattr(config, "ffn_config", None)):
        for name in names:
            if owner is module:
                value = vars(module).get(name)
            else:
                value = getattr(owner, name, None)
            if isinstance(value, int) and (owner is module or name != "top_k"):
                return value
    return 0


def router_biases(model: nn.Module) -> list[Tensor]:
    """Returns the biases that are added to the experts' scores before the top k are picked."""
    named = (*model.named_buffers(), *model.named_parameters())
    return [values for name, values in named if name.endswith(("correction_bias", "expert_bias"))]


def in_bfloat16(values: Tensor) -> Tensor:
    """Returns them rounded, in their own type."""
    return values.bfloat16().to(values.dtype)
