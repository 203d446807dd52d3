"""Exact attention over an engine's own cache, where it lies. Shapes are static, and nothing waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional

from tim_plugin.errors import TimError
from tim_plugin.exact import kernels
from tim_plugin.exact.spans import Spans
from tim_plugin.serve.step import Attention


class Pages:
    """Token t belongs to the sequence whose cache rows begin at `slots[origin[t]]`, and sees `lengths[t]` of them.

    Its own key and value go to the row `written[t]`.
    """

    def __init__(self, slots: Tensor, origin: Tensor, lengths: Tensor, written: Tensor) -> None:
        self.written = written
        self._slots = slots
        self._origin = origin
        self._stop = origin + lengths
        self._spans: dict[int | None, Spans] = {}

    @classmethod
    def of_blocks(
        cls, table: Tensor, ends: Tensor, positions: Tensor, slots: Tensor, block_size: int, stride: int
    ) -> "Pages":
        """Builds it from each sequence's blocks and the end of its tokens in the step, and each token's position and
        slot.

        Padding has the slot -1. It sees nothing, and writes to block 0, which is no sequence's.
        """
        origin = sequence_of_tokens(ends, len(positions)) * (table.shape[1] * block_size)
        lengths = (positions + 1).where(slots >= 0, 0)
        slots = slots.long().clamp(min=0)
        written = slots // block_size * stride + slots % block_size
        return cls(block_rows(table, block_size, stride), origin, lengths, written)

    def spans(self, window: int | None) -> Spans:
        if window not in self._spans:
            start = self._origin.maximum(self._stop - window) if window else self._origin
            self._spans[window] = Spans(self._slots, self._origin, start, self._stop)
        return self._spans[window]

    def attend(self, call: Attention, keys: Tensor, values: Tensor) -> Tensor:
        """`keys` and `values` are the layer's cache, [rows, heads, width]. Its values may be the wider."""
        width = call.values.shape[-1]
        spare = values.shape[-1] - width
        keys.index_copy_(0, self.written, call.keys)
        values.index_copy_(0, self.written, functional.pad(call.values, (0, spare)) if spare else call.values)
        attended = kernels.attention(call.queries, keys, values, self.spans(call.window), call.scale, **call.options)
        return attended[..., :width]


def block_rows(blocks: Tensor, block_size: int, stride: int) -> Tensor:
    """Returns the rows of all `blocks`, end to end. Block b has `block_size` of them, from row `b * stride`."""
    within = torch.arange(block_size, device=blocks.device)
    return (blocks.long().unsqueeze(-1) * stride + within).flatten()


def sequence_of_tokens(ends: Tensor, tokens: int) -> Tensor:
    """Returns the sequence of each token of a step, given where each sequence's tokens end.

    Padding counts to the last sequence.
    """
    places = torch.arange(tokens, device=ends.device, dtype=ends.dtype)
    return torch.searchsorted(ends, places, right=True).clamp(max=len(ends) - 1)


class PagedRows:
    """Reads a cache of opaque pages as rows: each page has its tokens' keys, and then their values."""

    def __init__(self, cache: Tensor, block_size: int, heads: int, width: int) -> None:
        row = heads * width
        self.stride, rest = divmod(cache.stride(0), row)
        if rest or self.stride < 2 * block_size:
            raise TimError(
                f"the engine's cache pages of {cache.stride(0)} numbers do not hold whole rows of {heads} x {width}"
            )
        count = (len(cache) - 1) * self.stride + 2 * block_size
        rows = cache.as_strided((count, heads, width), (row, width, 1))
        self.keys = rows[:-block_size]
        self.values = rows[block_size:]
