"""Makes a Hugging Face model compute with its weights as a quantised engine holds them. No parameter changes."""

import functools
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tim_plugin.align.shadow import shadowed
from tim_plugin.errors import TimError
from tim_plugin.hf.quantization import Scheme, sent_as
from tim_plugin.hf.structure import is_packed_experts

# The last two are gpt-oss's, which the built-in engine takes for matrices.
_MATRICES = ("weight", "gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
# What FSDP, gradient checkpointing and PEFT add to a weight's name.
_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.|base_model\.model\.|base_layer\.")


class _StraightThrough(torch.autograd.Function):
    """w + (round(w) - w).detach(), but for the two roundings of that sum, which would move it off the engine's."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            return function(values).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def straight_through(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Returns `function(values)`, with the gradient of the identity."""
    return _StraightThrough.apply(values, function)


def rounding_again(forward: Callable[..., object], *args: object) -> object:
    """Returns `forward(*args)`, keeping only `args` for the backward pass, which makes the rounded copies anew.

    Kept, they would take two more bytes a weight for each micro-batch in flight.
    """
    if not torch.is_grad_enabled():
        return forward(*args)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False)


def round_fused(scheme: Scheme, pattern: list[int], weight: Tensor) -> Tensor:
    """Returns a matrix whose rows come from several projections in turn, `pattern` from each, and again until they
    end.
    """
    if scheme.format.rows == 1 or len(pattern) == 1:
        return scheme.round(weight)
    parts = weight.unflatten(0, (-1, sum(pattern))).split(pattern, 1)
    return torch.cat([scheme.round(part.flatten(0, 1)).view(part.shape) for part in parts], 1).flatten(0, 1)


def match_quantization(model: nn.Module, scheme: Scheme, *, weights: bool = True) -> list[str]:
    """Round in each forward pass from now on, and return the names of the layers. An engine, whose weights are
    rounded as they are loaded, passes `weights=False` for the activations alone."""
    matched = {}
    for path, module in model.named_modules():
        path = _WRAPPERS.sub("", f"{path}.")
        names = [name for name in _MATRICES if _holds(module, name) and scheme.covers(_as_sent(path, name))]
        if not names or "lora_" in path or "Norm" in type(module).__name__:
            continue
        is_odd = getattr(module, "is_transposed", False) or not getattr(module, "is_concatenated", True)
        if is_odd and (scheme.format.rows, scheme.format.columns) != (1, 0):
            raise TimError(
                f"{path[:-1]} keeps its experts transposed or interleaved, so the plugin cannot tell which blocks the "
                "engine quantises. Switch match_quantization off"
            )
        matched[path[:-1]] = _Rounded(module, vars(module).get("forward"), scheme, names if weights else [])
    if not matched:
        raise TimError(f"the rollout's quantisation covers no layer of this model: {scheme.format.description}")
    for rounded in matched.values():
        if not isinstance(rounded.inner, _Rounded):
            vars(rounded.module)["forward"] = rounded
    return list(matched)


def _holds(module: nn.Module, name: str) -> bool:
    """Returns whether the module holds it directly, and not through a wrapper's attribute.

    FSDP1 keeps a plain tensor in a parameter's place.
    """
    return isinstance(module._parameters.get(name, vars(module).get(name)), Tensor)


def _as_sent(path: str, name: str) -> str:
    """A sync sends packed experts one by one. The first stands for all."""
    if name == "weight":
        return f"{path}weight"
    return f"{path}0.{name.replace('gate_up', 'up')}.weight"


@dataclass
class _Rounded:
    """A module's `forward`. It runs inside FSDP's hooks, where the weights are whole."""

    module: Any
    inner: Callable[..., Any] | None
    scheme: Scheme
    names: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return rounding_again(functools.partial(self._forward, **kwargs), *args)

    def _forward(self, *args: Any, **kwargs: Any) -> object:
        module = self.module
        if self.scheme.format.activations and is_packed_experts(module):
            return self._experts(*args, **kwargs)
        forward = self.inner or functools.partial(type(module).forward, module)
        with ExitStack() as stack:
            for name in self.names:
                stack.enter_context(shadowed(module, name, self.weight(name)))
            if self.scheme.format.activations and module.weight.dim() > 1:
                args = (self.round_input(args[0]), *args[1:])
            return forward(*args, **kwargs)

    def weight(self, name: str) -> Tensor:
        weight = getattr(self.module, name)
        if weight.dim() == 1:
            return weight
        parts, transposed = sent_as(name, self.module)
        return straight_through(functools.partial(self.scheme.round, parts=parts, transposed=transposed), weight)

    def round_input(self, values: Tensor) -> Tensor:
        return straight_through(self.scheme.round_input, values)

    def _experts(self, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        """The experts are always grouped: the other implementations have no place for the input of the second
        projection.
        """
        from transformers.integrations.moe import grouped_mm_experts_forward

        return grouped_mm_experts_forward(_RoundedExperts(self), self.round_input(hidden_states), *args, **kwargs)


class _RoundedExperts:
    """Stands in for an experts module. A weight is rounded as it is read, so one copy goes when the next is made."""

    def __init__(self, rounded: _Rounded) -> None:
        self._rounded = rounded

    def __getattr__(self, name: str) -> Any:
        rounded = self._rounded
        if name in rounded.names:
            return rounded.weight(name)
        value = getattr(rounded.module, name)
        if name in ("_apply_gate", "act_fn"):
            return lambda values: rounded.round_input(value(values))
        return value
