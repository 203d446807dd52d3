"""Which keys each query sees, in memory linear in the length: padded, packed, windowed and paged alike."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from tim_plugin.errors import TimError

# The name under which transformers finds exact attention and its mask, outside an engine.
ATTENTION = "tim_exact"
# Stock attention takes this many queries at a time where it needs a mask.
_PIECE = 128
_positions: ContextVar[Tensor | None] = ContextVar("tim_positions", default=None)


class Piece(NamedTuple):
    """Consecutive queries, the range of `slots` that they see, and whether they are just one causal sequence."""

    queries: slice
    keys: slice
    causal: bool


class Spans:
    """Query t sees the key rows `slots[start[t]:stop[t]]`. Its sequence begins at `slots[origin[t]]`. All are int64."""

    key_rows: int | None = None  # how many the mask was built for, if it came from a model

    def __init__(self, slots: Tensor, origin: Tensor, start: Tensor, stop: Tensor) -> None:
        self.slots = slots
        self.origin = origin
        self.start = start
        self.stop = stop
        self._tiles: dict[int, tuple[Tensor, Tensor]] = {}

    def tiles(self, size: int) -> tuple[Tensor, Tensor]:
        """Divides the queries into runs of one sequence, each of at most `size`, without waiting for the device.

        Returns each run's first query, padded with the number of queries, and the number of runs.
        """
        if size not in self._tiles:
            places = torch.arange(len(self.origin) + 1, device=self.origin.device)
            begins = self.origin != self.origin.roll(1)
            begins[::size].fill_(True)
            begun = begins.cumsum(0)
            self._tiles[size] = torch.searchsorted(begun, places, right=True), begun[-1:].clone()
        return self._tiles[size]

    @functools.cached_property
    def envelope(self) -> tuple[Tensor, Tensor]:
        """Returns, for each query, the lowest start from it on and the highest stop up to it. Both only rise."""
        return self.start.flip(0).cummin(0).values.flip(0), self.stop.cummax(0).values

    @functools.cached_property
    def readers(self) -> tuple[Tensor, Tensor]:
        """Returns, for each of `slots`, the start and the stop of a range of queries that holds all that see it."""
        lowest, highest = self.envelope
        places = torch.arange(len(self.slots), device=self.slots.device)
        return torch.searchsorted(highest, places, right=True), torch.searchsorted(lowest, places, right=True)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """Returns the queries, divided for stock attention kernels. Waits for the device."""
        start = self.start.tolist()
        stop = self.stop.tolist()
        pieces: list[Piece] = []
        for first, end in self._runs(start, stop):
            if start[end - 1] == start[first] == stop[first] - 1 and end - first > _PIECE // 2:
                pieces.append(Piece(slice(first, end), slice(start[first], stop[end - 1]), True))
                continue
            for low in range(first, end, _PIECE):
                high = min(low + _PIECE, end)
                last = pieces[-1] if pieces else None
                # Short neighbours share one call.
                if last and last.queries.stop == low and 0 < stop[high - 1] - last.keys.start <= _PIECE:
                    pieces[-1] = Piece(slice(last.queries.start, high), slice(last.keys.start, stop[high - 1]), False)
                else:
                    pieces.append(Piece(slice(low, high), slice(start[low], stop[high - 1]), False))
        return pieces

    @staticmethod
    def _runs(start: list[int], stop: list[int]) -> Iterator[tuple[int, int]]:
        """Yields the ranges of queries that continue one another, without padding."""
        first = 0
        for t in range(1, len(start) + 1):
            if t == len(start) or stop[t] != stop[t - 1] + 1 or not start[t - 1] <= start[t] < stop[t - 1]:
                if start[first] < stop[first]:
                    yield first, t
                first = t

    def attend(self, piece: Piece, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Runs stock attention for one piece, given its own queries, keys and values, each [tokens, heads, width]."""
        mask = None
        if not piece.causal:
            keys = torch.arange(piece.keys.start, piece.keys.stop, device=q.device)
            mask = (keys >= self.start[piece.queries, None]) & (keys < self.stop[piece.queries, None])
        k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=piece.causal, scale=scale)
        return out[0].transpose(0, 1)


@contextmanager
def packed_by(position_ids: Tensor | None) -> Iterator[None]:
    """Inside, masks know of packed sequences. Some models, like gpt-oss, do not tell them."""
    token = _positions.set(position_ids)
    try:
        yield
    finally:
        _positions.reset(token)


def sequence_starts(position_ids: Tensor) -> Tensor:
    """Returns whether each token, [batch, tokens], begins a sequence.

    Of several axes of positions, the first is the text's.
    """
    positions = position_ids[0] if position_ids.dim() == 3 else position_ids
    return positions.diff(prepend=positions[:, :1]) != 1


def spans_from_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: Device = "cpu",
    use_vmap: bool = False,
    **_: object,
) -> Spans:
    """This is a mask builder for transformers. `mask_function` holds the model's causality, window and packing."""
    rows = torch.arange(batch_size, device=device)[:, None]
    own = (torch.arange(q_length, device=device) + q_offset - kv_offset).expand(batch_size, -1)

    def sees(keys: Tensor) -> Tensor:
        return mask_function(rows, rows.new_zeros(()), own + kv_offset, keys + kv_offset)

    if use_vmap or (sees((own + 1).clamp(max=own[0, -1])) & (own < own[0, -1])).any():
        raise TimError("exact mode needs causal attention, but this model's mask lets a token see later ones")
    # A query sees an unbroken run of keys up to its own, so bisection finds the first.
    low = torch.zeros_like(own)
    high = own
    for _step in range(kv_length.bit_length()):
        middle = (low + high) // 2
        seen = sees(middle)
        low = torch.where(seen, low, middle + 1)
        high = torch.where(seen, middle, high)
    positions = _positions.get()
    if positions is not None and q_length == kv_length:
        high = high.maximum(own.where(sequence_starts(positions), 0).cummax(1).values)

    real = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device)
    if attention_mask is not None:
        given = attention_mask[:, kv_offset : kv_offset + kv_length]
        real[:, : given.shape[1]] = given
    before = real.flatten().cumsum(0).view_as(real) - real.long()
    stop = before.gather(1, own) + real.gather(1, own)
    start = torch.where(real.gather(1, own), before.gather(1, high), stop)
    origin = torch.where(stop - start == 1, start, before[:, :1]).cummax(1).values
    spans = Spans(real.flatten().nonzero()[:, 0], origin.flatten(), start.flatten(), stop.flatten())
    spans.key_rows = real.numel()
    return spans
