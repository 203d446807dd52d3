"""Remembers, in an engine's own process, its tensors as they were before the first sleep and the first sync.

Only what has changed since then travels with a fingerprint, so replicas that hold the same still answer alike.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.entries import Entry, Mark, Role
from tim_plugin.guard.weights.modules import ModelTensor, tensors_of
from tim_plugin.guard.weights.refresh import confirm_formulas
from tim_plugin.guard.weights.sources import Parameters, may_be_copy


class _Address(NamedTuple):
    """On a device, a pointer. On the host a graph holds the storage itself, which may be reallocated under it."""

    memory: int | StorageWeakRef
    offset: int


class _Start(NamedTuple):
    addresses: dict[str, _Address | None]
    # The buffers and attributes, each with the parameters whose values it held.
    entries: dict[str, Entry]
    captured: frozenset[Role]


_starts: "weakref.WeakKeyDictionary[nn.Module, _Start]" = weakref.WeakKeyDictionary()


def record_start(model: nn.Module, graphs: bool = False, attention_in_graphs: bool = True) -> None:
    """Call it once the engine has warmed up, and before it first sleeps. It keeps no tensor alive.

    Say `graphs` if it has captured CUDA graphs, which go on reading each tensor at the address that it has now.
    """
    tensors = list(tensors_of(model))
    confirm_formulas(model, tensors)
    collector = Collector((), spares=True)
    collector.add_model(tensors)
    entries = collector.read()
    parameters = Parameters(entries)
    kept = {}
    for name, entry in entries.items():
        if entry.role == Role.PARAMETER:
            continue
        if Mark.CURRENT in entry.marks:
            entry = replace(entry, marks=Mark.COPIED)
        elif may_be_copy(name, entry) and (match := parameters.find(name, entry)):
            marks = Mark.COPIED | Mark.JOINED if match.is_exact else Mark.COPIED
            entry = replace(entry, marks=marks, sources=match.sources)
        kept[name] = entry
    captured = set(Role) if graphs else set()
    if not attention_in_graphs:  # which is where engines keep most of their derived copies
        captured.discard(Role.ATTRIBUTE)
    addresses = {tensor.name: _address(tensor.values) for tensor in tensors}
    _starts[model] = _Start(addresses, kept, frozenset(captured))


def accept_buffers(model: nn.Module) -> None:
    """The buffers have been given other values on purpose, which now count as those of the start."""
    if start := _starts.get(model):
        collector = Collector((), spares=True)
        collector.add_model([tensor for tensor in tensors_of(model) if tensor.traits.role == Role.BUFFER])
        start.entries.update(collector.read())


def marked(model: nn.Module, tensors: Sequence[ModelTensor], entries: dict[str, Entry]) -> dict[str, Entry]:
    """`entries` are those of `tensors`. They come back as they are if the model's start was not recorded."""
    if (start := _starts.get(model)) is None:
        return entries
    entries = dict(entries)
    for name, values, traits in tensors:
        if (entry := entries.get(name)) is None or (address := start.addresses.get(name)) is None:
            continue
        marks = Mark.NONE
        sources = entry.sources
        if _address(values) not in (address, None):
            marks |= Mark.MOVED | Mark.CAPTURED if traits.role in start.captured else Mark.MOVED
        if (first := start.entries.get(name)) and (first.shape, first.dtype) == (entry.shape, entry.dtype):
            marks |= Mark.UNCHANGED if first.checksum == entry.checksum else Mark.CHANGED
            if Mark.COPIED in first.marks:
                marks |= first.marks
                sources = first.sources
        if marks:
            entries[name] = replace(entry, marks=entry.marks | marks, sources=sources)
    return entries


def _address(values: Tensor) -> _Address | None:
    """Returns None for an empty tensor, and for a subclass, which may have no memory of its own."""
    if type(values).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not values.numel():
        return None
    if values.is_cpu:
        return _Address(StorageWeakRef(values.untyped_storage()), int(values.storage_offset()))
    return _Address(values.data_ptr(), 0)
