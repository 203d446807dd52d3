"""The built-in engine's paged KV cache, and attention over it on the exact kernels or on torch's."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tim_plugin.engine.blocks import BLOCK
from tim_plugin.engine.states import StatePool
from tim_plugin.exact.recurrence import States
from tim_plugin.exact.spans import Spans
from tim_plugin.serve.pages import Pages, block_rows
from tim_plugin.serve.step import Attention

# Stock attention pads the sequences that it decodes together. None is padded to more than this many times its length,
# unless all of the padding is under this many keys, which cost about as much as another call.
_PADDING_FACTOR = 1.5
_PADDING_KEYS = 1024


class KVCache:
    """Tensors with a row for each slot. Each is made at its first write, on the device of what is written."""

    def __init__(self) -> None:
        self.slots = 0
        self.recurrent = StatePool()
        self.tensors: dict[Hashable, Tensor] = {}

    def grow(self, slots: int) -> None:
        for key, old in self.tensors.items():
            self.tensors[key] = old.new_zeros((slots, *old.shape[1:]))
            self.tensors[key][: self.slots] = old
        self.slots = slots

    def rows(self, key: Hashable, like: Tensor) -> Tensor:
        if key not in self.tensors:
            self.tensors[key] = like.new_zeros((self.slots, *like.shape[1:]))
        return self.tensors[key]

    def write(self, key: Hashable, slots: Tensor, values: Tensor) -> Tensor:
        return self.rows(key, values).index_copy_(0, slots, values)


@dataclass
class PagedStep:
    """Token t is at `positions[t]` of the sequence whose blocks begin at `blocks[first_blocks[t]]`.

    The first `singles` tokens are each the only one of their sequence.
    """

    cache: KVCache
    exact: bool
    positions: Tensor
    first_blocks: Tensor
    blocks: Tensor
    singles: int
    _pages: dict[torch.device, Pages] = field(default_factory=dict)
    _views: dict[tuple[torch.device, int | None], "_View"] = field(default_factory=dict)

    def pages(self, device: torch.device) -> Pages:
        if device not in self._pages:
            slots = block_rows(self.blocks.to(device), BLOCK, BLOCK)
            origin = self.first_blocks.to(device) * BLOCK
            positions = self.positions.to(device)
            self._pages[device] = Pages(slots, origin, positions + 1, slots[origin + positions])
        return self._pages[device]

    def states(self, layer: nn.Module) -> States:
        return self.cache.recurrent.states(layer)

    def attend(self, call: Attention) -> Tensor:
        device = call.queries.device
        pages = self.pages(device)
        keys = self.cache.rows((call.layer, "keys"), call.keys)
        values = self.cache.rows((call.layer, "values"), call.values)
        if self.exact:
            return pages.attend(call, keys, values)
        keys.index_copy_(0, pages.written, call.keys)
        values.index_copy_(0, pages.written, call.values)
        if (device, call.window) not in self._views:
            self._views[device, call.window] = _View(pages.spans(call.window), self.singles)
        return self._views[device, call.window].stock_attention(call.queries, keys, values, call.scale)


class _Group(NamedTuple):
    """Single tokens that are decoded in one call: the slots of their keys, padded, and which of those are real."""

    tokens: Tensor | slice
    slots: Tensor
    real: Tensor


def _alike(lengths: list[int]) -> list[list[int]]:
    """Returns places in `lengths`, longest first. There are at most as many groups as powers of `_PADDING_FACTOR`."""
    groups: list[list[int]] = []
    longest = padding = 0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += longest - lengths[place]
        if groups and (longest <= _PADDING_FACTOR * lengths[place] or padding <= _PADDING_KEYS):
            groups[-1].append(place)
        else:
            groups.append([place])
            longest = lengths[place]
            padding = 0
    return groups


class _View:
    """What the layers on one device, with one window, share under torch's kernels."""

    def __init__(self, spans: Spans, singles: int) -> None:
        self.spans = spans
        self._singles = singles

    @functools.cached_property
    def _groups(self) -> list[_Group]:
        spans = self.spans
        count = self._singles
        found = []
        lengths = (spans.stop[:count] - spans.start[:count]).tolist()
        groups = _alike(lengths)
        for places in groups:
            tokens = spans.start.new_tensor(places) if len(groups) > 1 else slice(count)
            start = spans.start[tokens, None]
            stop = spans.stop[tokens, None]
            keys = start + torch.arange(lengths[places[0]], device=start.device)
            found.append(_Group(tokens, spans.slots[keys.minimum(stop - 1)], (keys < stop)[:, None, None]))
        return found

    @functools.cached_property
    def _others(self) -> Spans:
        spans = self.spans
        count = self._singles
        return Spans(spans.slots, spans.origin[count:], spans.start[count:], spans.stop[count:])

    def stock_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        others = self._others
        count = self._singles
        out = q.new_empty((*q.shape[:2], v.shape[2]))
        for tokens, slots, real in self._groups:
            keys, values = (tensor.index_select(0, slots.flatten()).unflatten(0, slots.shape) for tensor in (k, v))
            queries = q[tokens].unflatten(1, (k.shape[1], -1))  # the heads that share a key take the place of queries
            attended = torch.nn.functional.scaled_dot_product_attention(
                queries, keys.transpose(1, 2), values.transpose(1, 2), real, scale=scale
            )
            out[tokens] = attended.flatten(1, 2).to(out.dtype)
        for piece in others.pieces:
            rows = others.slots[piece.keys]
            out[count:][piece.queries] = others.attend(piece, q[count:][piece.queries], k[rows], v[rows], scale)
        return out
