"""The paged KV cache, behind transformers' attention interface. The rest of the model's code is the trainer's."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tim_plugin.engine.blocks import BLOCK
from tim_plugin.exact import kernels
from tim_plugin.exact.model import token_rows
from tim_plugin.exact.spans import Spans
from tim_plugin.hf.types import ModelConfig

_PAGED = "tim_paged"
# Stock attention pads the sequences that it decodes together. None is padded to more than this many times its length,
# unless all of the padding is under this many keys, which cost about as much as another call.
_PADDING_FACTOR, _PADDING_KEYS = 1.5, 1024
_current: ContextVar["Step"] = ContextVar("tim_step")


class Cache:
    """Tensors with a row for each slot. Each is made at its first write, on the device of what is written."""

    def __init__(self) -> None:
        self.slots = 0
        self.tensors: dict[Hashable, Tensor] = {}

    def grow(self, slots: int) -> None:
        for key, old in self.tensors.items():
            self.tensors[key] = old.new_zeros((slots, *old.shape[1:]))
            self.tensors[key][: self.slots] = old
        self.slots = slots

    def write(self, key: Hashable, slots: Tensor, values: Tensor) -> Tensor:
        if key not in self.tensors:
            self.tensors[key] = values.new_zeros((self.slots, *values.shape[1:]))
        return self.tensors[key].index_copy_(0, slots, values)


@dataclass
class Step:
    """Token t is at `positions[t]` of the sequence whose blocks begin at `blocks[first_blocks[t]]`.

    The first `singles` tokens are each the only one of their sequence.
    """

    cache: Cache
    exact: bool
    positions: Tensor
    first_blocks: Tensor
    blocks: Tensor
    singles: int
    _views: dict[tuple[torch.device, int | None], "_View"] = field(default_factory=dict)

    def view(self, device: torch.device, window: int | None = None) -> "_View":
        if (device, window) not in self._views:
            self._views[device, window] = _View(self, device, window)
        return self._views[device, window]


class _Group(NamedTuple):
    """Single tokens that are decoded in one call: the slots of their keys, padded, and which of those are real."""

    tokens: Tensor | slice
    slots: Tensor
    real: Tensor


def _alike(lengths: list[int]) -> list[list[int]]:
    """Places in `lengths`, longest first. There are at most as many groups as powers of `_PADDING_FACTOR`."""
    groups: list[list[int]] = []
    longest = padding = 0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += longest - lengths[place]
        if groups and (longest <= _PADDING_FACTOR * lengths[place] or padding <= _PADDING_KEYS):
            groups[-1].append(place)
        else:
            groups.append([place])
            longest, padding = lengths[place], 0
    return groups


class _View:
    """What the layers on one device, with one window, share."""

    def __init__(self, step: Step, device: torch.device, window: int | None) -> None:
        slots = (step.blocks.to(device)[:, None] * BLOCK + torch.arange(BLOCK, device=device)).flatten()
        origin = step.first_blocks.to(device) * BLOCK
        stop = origin + step.positions.to(device) + 1
        self.spans = Spans(slots, origin, origin.maximum(stop - window) if window else origin, stop)
        self.written = slots[stop - 1]
        self._singles = step.singles

    @functools.cached_property
    def _groups(self) -> list[_Group]:
        spans, count, found = self.spans, self._singles, []
        lengths = (spans.stop[:count] - spans.start[:count]).tolist()
        groups = _alike(lengths)
        for places in groups:
            tokens = spans.start.new_tensor(places) if len(groups) > 1 else slice(count)
            start, stop = spans.start[tokens, None], spans.stop[tokens, None]
            keys = start + torch.arange(lengths[places[0]], device=start.device)
            found.append(_Group(tokens, spans.slots[keys.minimum(stop - 1)], (keys < stop)[:, None, None]))
        return found

    @functools.cached_property
    def _others(self) -> Spans:
        spans, count = self.spans, self._singles
        return Spans(spans.slots, spans.origin[count:], spans.start[count:], spans.stop[count:])

    def stock_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        others, count, out = self._others, self._singles, q.new_empty((*q.shape[:2], v.shape[2]))
        for tokens, slots, real in self._groups:
            keys, values = (each.index_select(0, slots.flatten()).unflatten(0, slots.shape) for each in (k, v))
            queries = q[tokens].unflatten(1, (k.shape[1], -1))  # the heads that share a key take the place of queries
            attended = torch.nn.functional.scaled_dot_product_attention(
                queries, keys.transpose(1, 2), values.transpose(1, 2), real, scale=scale
            )
            out[tokens] = attended.flatten(1, 2).to(out.dtype)
        for piece in others.pieces:
            rows = others.slots[piece.keys]
            out[count:][piece.queries] = others.attend(piece, q[count:][piece.queries], k[rows], v[rows], scale)
        return out


@contextmanager
def paged(config: ModelConfig, step: Step) -> Iterator[None]:
    """Inside, the model of `config` takes a step's tokens as one row."""
    _register()
    # The property's setter would also visit sub-configs, at every step.
    previous, token = config._attn_implementation_internal, _current.set(step)
    config._attn_implementation_internal = _PAGED
    try:
        yield
    finally:
        config._attn_implementation_internal = previous
        _current.reset(token)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_PAGED, _attention)
    AttentionMaskInterface.register(_PAGED, _window)


def _window(local_size: int | None = None, **_: object) -> int | None:
    """The model hands each layer the mask of its kind, which is how a layer learns its window."""
    return local_size


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: int | None,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    step, scale = _current.get(), scaling or q.shape[-1] ** -0.5
    view, q = step.view(q.device, window=attention_mask), token_rows(q)
    k = step.cache.write((module, "keys"), view.written, token_rows(k))
    v = step.cache.write((module, "values"), view.written, token_rows(v))
    out = kernels.attention(q, k, v, view.spans, scale) if step.exact else view.stock_attention(q, k, v, scale)
    return out[None], None
