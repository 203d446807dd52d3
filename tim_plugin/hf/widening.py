"""Computes in float32 with a model that is held in 16 bits, by widening one layer's weights at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.hf.loading import buffers_of_type
from tim_plugin.hf.types import Model

_ATTRIBUTE = "tim_widening"
_BUFFERS_ATTRIBUTE = "tim_buffers_by_type"
_NARROW = (torch.bfloat16, torch.float16)


class _Widening:
    def __init__(self) -> None:
        self.is_on = True
        self._held: dict[nn.Module, list[tuple[nn.Parameter, Tensor]]] = {}
        self._head: nn.Module | None = None

    def widen(self, module: nn.Module, *_: object) -> None:
        held = self._held.setdefault(module, [])
        for weight in module.parameters():
            if self.is_on and weight.dtype in _NARROW:
                held.append((weight, weight.data))
                weight.data = weight.data.float()

    def restore(self, module: nn.Module, *_: object) -> None:
        for weight, values in self._held.pop(module, ()):
            weight.data = values

    def start_pass(self, model: Model, _: object) -> None:
        self._head = model.get_output_embeddings()

    def widen_head(self, *_: object) -> None:
        """This runs before the head is called, since Mamba and others first cast its input to the type of its
        weight.
        """
        if self._head is not None:
            self.widen(self._head)

    def end_pass(self, *_: object) -> None:
        if self._head is not None:
            self.restore(self._head)
        self._head = None


def compute_in_float32(model: Model) -> None:
    widening = vars(model)[_ATTRIBUTE] = _Widening()
    for unit in _units(model):
        unit.register_forward_pre_hook(widening.widen)
        unit.register_forward_hook(widening.restore, always_call=True)
    model.register_forward_pre_hook(widening.start_pass)
    model.base_model.register_forward_hook(widening.widen_head)
    model.register_forward_hook(widening.end_pass, always_call=True)


def computes_in_float32(model: Model) -> bool:
    widening = vars(model).get(_ATTRIBUTE)
    return model.dtype == torch.float32 or bool(widening and widening.is_on)


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """Yields whole layers, since one may use its children's weights without calling them, and what lies around
    those.
    """
    for child in module.children():
        if isinstance(module, nn.ModuleList) or next(child.parameters(recurse=False), None) is not None:
            yield child
        else:
            yield from _units(child)


@contextmanager
def as_held(model: Model) -> Iterator[None]:
    """Inside, the model computes in the type that its weights have now, as if it had been loaded in that type.

    So its buffers follow the weights, where they would. One of another type would turn the activations into float32.
    """
    widening = vars(model).get(_ATTRIBUTE) or _Widening()
    was_on = widening.is_on
    originals = [(buffer, buffer.data) for buffer in _buffers_to_cast(model)]
    widening.is_on = False
    try:
        for buffer, values in originals:
            buffer.data = values.to(model.dtype)
        yield
    finally:
        widening.is_on = was_on
        for buffer, values in originals:
            buffer.data = values


def _buffers_to_cast(model: Model) -> list[Tensor]:
    dtype = model.dtype
    others = {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    others = {name: buffer for name, buffer in others.items() if buffer.dtype != dtype}
    if dtype not in _NARROW or not others:
        return []
    known = vars(model).setdefault(_BUFFERS_ATTRIBUTE, {})
    if dtype not in known:
        try:
            known[dtype] = buffers_of_type(model, dtype)
        except TimError:  # most models have no buffer that follows the weights, and can go on without this
            known[dtype] = set()
    return [buffer for name, buffer in others.items() if name in known[dtype]]
