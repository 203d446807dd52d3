"""Computes in float32 with a model that is held in 16 bits, by widening one layer's weights at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_ATTRIBUTE = "tim_widening"


class _Widening:
    def __init__(self) -> None:
        self.is_on = True
        self._held: dict[nn.Module, list[tuple[nn.Parameter, Tensor]]] = {}

    def widen(self, module: nn.Module, _: object) -> None:
        narrow = [each for each in module.parameters() if each.dtype in (torch.bfloat16, torch.float16)]
        self._held[module] = [(each, each.data) for each in narrow if self.is_on]
        for weight, values in self._held[module]:
            weight.data = values.float()

    def restore(self, module: nn.Module, *_: object) -> None:
        for weight, values in self._held.pop(module, ()):
            weight.data = values


def compute_in_float32(model: nn.Module) -> None:
    widening = vars(model)[_ATTRIBUTE] = _Widening()
    for unit in _units(model):
        unit.register_forward_pre_hook(widening.widen)
        unit.register_forward_hook(widening.restore, always_call=True)


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """Whole layers, since one may use its children's weights without calling them, and what lies around those."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) or next(child.parameters(recurse=False), None) is not None:
            yield child
        else:
            yield from _units(child)


@contextmanager
def as_held(model: nn.Module) -> Iterator[None]:
    """Inside, the model computes in the type of its weights."""
    widening = vars(model).get(_ATTRIBUTE) or _Widening()
    widening.is_on = False
    try:
        yield
    finally:
        widening.is_on = True
