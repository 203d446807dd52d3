"""Float32 router logits: the same low-precision operands as before, and no rounding of their product."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tim_plugin.align.head import fp32_linear
from tim_plugin.errors import TimError
from tim_plugin.hf.routers import SWITCH_OFF, find_routers

_FIX = "Switch fp32_router off"
# What a MoE block calls the child that scores its experts.
_GATES = ("gate", "router")
# Aria scores its experts outside the module that picks them. In the others, float32 would reach the experts' matmuls.
_UNFIT = ("aria_text", "dbrx", "llama4", "llama4_text")


def use_fp32_router(model: nn.Module) -> None:
    """Changes a Hugging Face model in place. No parameter is copied, cast or renamed."""
    try:
        routers = find_routers(model)
    except TimError as error:
        reason = str(error).partition("cannot be replayed: ")[2].partition(f". {SWITCH_OFF}")[0] or error
        raise TimError(f"fp32_router finds no routers to work on: {reason}. {_FIX}") from None
    if routers.model_name in _UNFIT:
        raise TimError(f"fp32_router does not work on {routers.model_name}'s MoE block. {_FIX}")
    for router in routers.routers:
        children = router.module._modules
        module = next((child for name in _GATES if (child := children.get(name)) is not None), router.module)
        if not isinstance(inner := vars(module).get("forward"), _InFloat32):
            vars(module)["forward"] = _InFloat32(router.name, module, inner, routers.layout.experts)


@dataclass
class _InFloat32:
    """A router's `forward`, in which the projection onto the experts leaves float32."""

    name: str
    module: nn.Module
    inner: Callable[..., Any] | None
    experts: int

    def __call__(self, *args: object, **kwargs: object) -> object:
        with _Projections(self.experts) as projections:
            output = (self.inner or functools.partial(type(self.module).forward, self.module))(*args, **kwargs)
        if not projections.count:
            raise TimError(f"fp32_router is on, but {self.name} scores its experts with no linear layer. {_FIX}")
        return output


class _Projections(TorchFunctionMode):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.experts = experts
        self.count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if func is nn.functional.linear and len(args[1]) == self.experts:
            self.count += 1
            return fp32_linear(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def use_fp32_gates(model: nn.Module, linear: type, engine: str) -> None:
    """This is for vLLM's and SGLang's models, whose routers are a `linear` layer that returns its output and a bias."""
    gates: dict[str, Any] = {
        name: module for name, module in model.named_modules() if name.rpartition(".")[2] in _GATES
    }
    gates = {name: gate for name, gate in gates.items() if isinstance(getattr(gate, "weight", None), Tensor)}
    if not gates:
        raise TimError(f"fp32_router is on, but {engine}'s {type(model).__name__} has no gate or router layer. {_FIX}")
    for name, gate in gates.items():
        if not issubclass(type(gate), linear) or gate.weight.element_size() < 2 or not gate.weight.is_floating_point():
            raise TimError(
                f"fp32_router needs a plain, unquantised {linear.__name__} in {engine}, and {name} is a "
                f"{type(gate).__name__} in {gate.weight.dtype}. {_FIX}"
            )
        gate.forward = functools.partial(_gate, gate)


def _gate(gate: Any, hidden_states: Tensor) -> Tensor | tuple[Tensor, None]:
    """Returns widened operands, which an engine's compiler can trace. A router's weight is small."""
    bias = None if gate.bias is None else gate.bias.float()
    logits = nn.functional.linear(hidden_states.float(), gate.weight.float(), bias)
    return (logits, None) if getattr(gate, "return_bias", True) else logits
