"""Derives an engine's copies of its own weights again, in their own memory, where their formula is known."""

import weakref
from collections.abc import Iterable

import torch
from torch import nn

from tim_plugin.guard.weights import engine_modules
from tim_plugin.guard.weights.entries import Mark
from tim_plugin.guard.weights.modules import ModelTensor, tensors_of

# For each model, the copies that have been seen to equal their formula. A version may derive one otherwise.
_confirmed: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


def confirm_formulas(model: nn.Module, tensors: Iterable[ModelTensor]) -> None:
    current = (tensor.name for tensor in tensors if Mark.CURRENT in tensor.traits.marks)
    _confirmed.setdefault(model, set()).update(current)


@torch.inference_mode()  # engines make most of these copies in that mode
def refresh_copies(model: nn.Module) -> None:
    confirmed = _confirmed.get(model, ())
    for name, values, traits in tensors_of(model):
        if Mark.CURRENT in traits.marks or not (Mark.OUTDATED in traits.marks or name in confirmed):
            continue
        path, _, attribute = name.rpartition(".")
        formula = engine_modules.formula(model.get_submodule(path), attribute, values)
        if formula and formula.fits(values):
            values.copy_(formula.values)
