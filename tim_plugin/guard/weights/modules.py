"""Finds the tensors that a model computes with: parameters, buffers, and those that it keeps as plain attributes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tim_plugin.guard.weights import engine_modules
from tim_plugin.guard.weights.entries import Mark, Role
from tim_plugin.guard.weights.names import is_constant

# What an engine writes as it runs.
_SCRATCH = re.compile(r"kv_cache|[kv]_cache|workspace|scratch|_buf|expert_load|_state|metadata|_embeds\b")
# These kinds of RoPE compute their frequencies anew from the length of the input.
_MOVING_ROPE = re.compile(r"dynamic|longrope")
# vLLM's attention keeps its backend here, which is no module and has copies of its own, such as float32 sinks.
_HELPERS = ("impl",)
# A longer list or dict holds no weights, and would take long to search.
_MOST_ITEMS = 512
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


class Traits(NamedTuple):
    role: Role = Role.PARAMETER
    # The heights of the projections that are fused in it.
    segments: tuple[int, ...] = ()
    # Under expert parallelism, the ids of the experts on this rank, or a tensor with each expert's place here or -1.
    experts: Sequence[int] | Tensor = ()
    marks: Mark = Mark.NONE
    sources: tuple[str, ...] = ()


class ModelTensor(NamedTuple):
    name: str
    values: Tensor
    traits: Traits


def tensors_of(model: nn.Module) -> Iterator[ModelTensor]:
    """A tensor that has several names comes under each. Views of a parameter are left out."""
    modules = [(f"{path}." if path else "", module) for path, module in model.named_modules(remove_duplicate=False)]
    # Read directly: for a small model, `named_parameters` on each module would be most of a fingerprint's time.
    parameters = {_memory(values) for _, module in modules for values in module._parameters.values()} - {None}
    registered = parameters | {_memory(values) for _, module in modules for values in module._buffers.values()}
    for prefix, module in modules:
        yield from _parameters(prefix, module)
        if _MOVING_ROPE.search(str(vars(module).get("rope_type", ""))):
            continue
        for name, values in module._buffers.items():
            if values is not None and _is_kept(prefix, name, values) and _memory(values) not in parameters:
                is_persistent = name not in module._non_persistent_buffers_set
                traits = Traits(Role.BUFFER, marks=Mark.PERSISTENT if is_persistent else Mark.NONE)
                yield _derived(prefix, module, name, values, traits)
        for name, values in _attributes(module):
            if _is_readable(name, values) and _is_kept(prefix, name, values) and _memory(values) not in registered:
                yield _derived(prefix, module, name, values, Traits(Role.ATTRIBUTE))


def _parameters(prefix: str, module: nn.Module) -> Iterator[ModelTensor]:
    if not module._parameters:
        return
    traits = Traits(Role.PARAMETER, engine_modules.segments(module), engine_modules.local_experts(module))
    for name, values in module._parameters.items():
        if values is not None and not values.is_meta:
            order = engine_modules.expert_order(module, name)
            its_traits = traits._replace(marks=order) if order else traits
            yield ModelTensor(prefix + name, engine_modules.used_part(module, name, values), its_traits)


def _derived(prefix: str, module: nn.Module, name: str, values: Tensor, traits: Traits) -> ModelTensor:
    if derivation := engine_modules.derivation(module, name, values):
        traits = traits._replace(
            marks=traits.marks | Mark.DERIVED | derivation.mark, sources=(prefix + derivation.source,)
        )
    return ModelTensor(prefix + name, values, traits)


def _attributes(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if name in _TORCH_ATTRIBUTES:
            continue
        if isinstance(value, Tensor):
            yield name, value
            continue
        if name in _HELPERS:
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in items if isinstance(item, Tensor))


def _is_readable(name: str, values: Tensor) -> bool:
    """An attribute can be anything. Indices, masks and lone numbers are no copies of weights."""
    if type(values).__torch_dispatch__ is not Tensor.__torch_dispatch__ or values.layout != torch.strided:
        return False
    if values.is_nested or values.is_quantized or not values.numel() or not _memory(values):
        return False
    if values.is_floating_point() or values.is_complex():
        return values.numel() > 1 or is_constant(name)
    return "weight" in name and values.dtype != torch.bool


def _is_kept(prefix: str, name: str, values: Tensor) -> bool:
    return not values.is_meta and ("weight" in name or not _SCRATCH.search(prefix + name))


def _memory(values: Tensor | None) -> int | None:
    """Returns None for a subclass, which may have no memory of its own."""
    if values is None or type(values).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    return values.untyped_storage().data_ptr() or None
