"""Counts what a call asks of torch. On meta or fake tensors that is free at any size, and the same on any machine."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Each gives the position of its left factor.
_PRODUCTS = {"mm": 0, "bmm": 0, "_int_mm": 0, "mv": 0, "dot": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
# These read as much of their first argument as they return.
_LOOKUPS = {"gather", "index", "index_select", "embedding", "take"}
# These write as much of their first argument as their last holds.
_UPDATES = {"scatter_", "scatter_add_", "index_put_", "index_add_", "index_copy_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_NO_WORK = {"_unsafe_view", "device", "lift_fresh", "set_", "resize_", "unsqueeze_", "squeeze_", "t_", "transpose_"}
# The host has to wait for these, to learn a value or a size.
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}


@dataclass
class Traffic:
    """`moved`: bytes read and written. `flops`: of matrix products, by their inputs' dtype. `calls`: by operator,
    without views. `reads`: times that the host waited for a tensor. `peak`: the most bytes of new tensors alive."""

    moved: int = 0
    flops: Counter[torch.dtype] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    reads: int = 0
    peak: int = 0


def count(call: Callable[[], object]) -> Traffic:
    with _Counting() as mode:
        call()
    return mode.traffic


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.traffic, self._alive = Traffic(), 0

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        result, name, traffic = func(*args, **kwargs), func.overloadpacket.__name__, self.traffic
        if func.is_view or name in _NO_WORK:
            return result
        inputs, outputs = _tensors((args, {**kwargs, "out": None})), _tensors(result)
        if not func._schema.is_mutable:
            for output in outputs:
                self._hold(output.untyped_storage())
        if name in _ALLOCATIONS:
            return result

        traffic.calls[name] += 1
        to_host = any(not each.is_cpu for each in inputs) and any(each.is_cpu for each in outputs)
        traffic.reads += to_host or name in _WAITS
        if name in _PRODUCTS:
            left = args[_PRODUCTS[name]]
            traffic.flops[left.dtype] += 2 * outputs[0].numel() * left.shape[-1]
        if name in _LOOKUPS:
            inputs = [*outputs, *inputs[1:]]
        elif name in _UPDATES:
            inputs, outputs = inputs[1:], inputs[-1:]
        elif name in _OVERWRITES:
            inputs = inputs[1:]
        traffic.moved += _size(inputs) + _size(outputs)
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        self._alive += storage.nbytes()
        self.traffic.peak = max(self.traffic.peak, self._alive)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self._alive -= size


def _tensors(tree: object) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _size(tensors: Iterable[Tensor]) -> int:
    """An expanded tensor counts as what it was expanded from."""
    return sum(
        each.element_size()
        * torch.Size(n for n, stride in zip(each.shape, each.stride(), strict=True) if stride).numel()
        for each in tensors
    )
