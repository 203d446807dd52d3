"""Runs the decode step as a CUDA graph, one for each bucket of batch size and context length."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from tim_plugin.errors import TimWarning

Replay = Callable[[], Tensor]
# Buckets are powers of these. Spare rows cost work, but spare columns of the block table are never read.
_BATCH_BASE, _TABLE_BASE = 2, 16


class Graphs:
    """Stands in for `decode(ids, positions, tables)`. A graph is kept only if it gives that function's very bits."""

    def __init__(self, decode: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self._decode = decode
        self._buckets: dict[tuple[int, int], tuple[list[Tensor], Replay]] = {}
        self._pool: object = None
        self.failure: str | None = None

    def clear(self) -> None:
        """When the cache that the graphs point to has moved."""
        self._buckets, self._pool = {}, None

    def give_up(self, reason: str) -> None:
        self.failure = reason
        self.clear()
        warnings.warn(f"Decoding goes on without a CUDA graph: {reason}", TimWarning, stacklevel=2)

    def __call__(self, ids: Tensor, positions: Tensor, tables: Tensor) -> Tensor:
        if self.failure:
            return self._decode(ids, positions, tables)
        rows, width = shape = _bucket(len(ids), _BATCH_BASE), _bucket(tables.shape[1], _TABLE_BASE)
        inputs, replay = self._buckets.get(shape, ([], None))
        inputs = inputs or [ids.new_zeros(rows), ids.new_zeros(rows), ids.new_zeros((rows, width))]
        for static, values in zip(inputs, (ids, positions, tables), strict=True):
            static.zero_()[tuple(map(slice, values.shape))] = values  # spare rows decode position 0 of block 0
        if replay:
            return replay()[: len(ids)]
        expected = self._decode(*inputs)[: len(ids)]  # also compiles the kernels and allocates the cache
        try:
            replay = self._capture(lambda: self._decode(*inputs))
            self._buckets[shape] = inputs, replay
            if not replay()[: len(ids)].equal(expected):
                self.give_up("its logits differ")
        except RuntimeError as error:
            self.give_up(str(error).partition("\n")[0])
        return expected

    def _capture(self, step: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._pool):  # type: ignore[arg-type]
            logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def _bucket(size: int, base: int) -> int:
    return base * _bucket(-(-size // base), base) if size > 1 else 1
