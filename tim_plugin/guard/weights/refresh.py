"""Derives an engine's copies of its own weights again, in their own memory, where it is known how."""

import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from tim_plugin.guard.weights import engine_modules
from tim_plugin.guard.weights.entries import Mark
from tim_plugin.guard.weights.modules import ModelTensor, tensors_of

# For each copy that joins parameters, their names in order.
Joins = Mapping[str, Sequence[str]]
# For each model, the copies that have been seen to equal their formula. A version may derive one otherwise.
_confirmed: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


def confirm_formulas(model: nn.Module, tensors: Iterable[ModelTensor]) -> None:
    current = (tensor.name for tensor in tensors if Mark.CURRENT in tensor.traits.marks)
    _confirmed.setdefault(model, set()).update(current)


@torch.inference_mode()  # engines make most of these copies in that mode
def refresh_copies(model: nn.Module, joins: Joins) -> None:
    """Refreshes the copies with a formula, and the `joins`. It allocates no more than one layer's routers."""
    confirmed = _confirmed.get(model, ())
    tensors = {tensor.name: tensor for tensor in tensors_of(model)}
    for name, values, traits in tensors.values():
        if Mark.CURRENT in traits.marks:
            continue
        if Mark.OUTDATED in traits.marks or name in confirmed:
            _apply_formula(model, name, values)
        elif name in joins and all(source in tensors for source in joins[name]):
            _join(values, [tensors[source].values for source in joins[name]])


def _apply_formula(model: nn.Module, name: str, values: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    formula = engine_modules.formula(model.get_submodule(path), attribute, values)
    if formula and formula.fits(values):
        values.copy_(formula.values)


def _join(values: Tensor, sources: Sequence[Tensor]) -> None:
    """A copy that is padded or strided is left as it is."""
    sizes = [source.numel() for source in sources]
    if values.is_contiguous() and values.numel() == sum(sizes):
        for part, source in zip(values.view(-1).split(sizes), sources, strict=True):
            part.view(source.shape).copy_(source)
