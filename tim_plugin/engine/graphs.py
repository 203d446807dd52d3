"""Runs the decode step as a CUDA graph, one for each bucket of batch size and context length."""

import functools
import warnings
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from tim_plugin.errors import TimError, TimWarning

Replay = Callable[[], Tensor]
# Buckets are powers of these. Spare rows cost work, but spare columns of the block table are never read.
_BATCH_BASE = 2
_TABLE_BASE = 16


class _NotCapturedError(Exception):
    """The step raised, and CUDA ended the capture in good order. None of its kernels has run."""


class Graphs:
    """Stands in for `decode(ids, positions, tables)`. A graph is kept only if it gives that function's very bits.

    Decoding goes on without graphs only where a failure is known to have left nothing behind. A capture that CUDA
    invalidated leaves torch's allocator and random generator in their capturing state, which no public call resets.
    """

    def __init__(self, decode: Callable[[Tensor, Tensor, Tensor], Tensor], device: torch.device) -> None:
        self._decode = decode
        self._device = device
        self._buckets: dict[tuple[int, int], tuple[list[Tensor], Replay]] = {}
        self._pool: object = None
        self._stream: torch.cuda.Stream | None = None
        self.failure: str | None = None
        self._is_fatal = False

    def clear(self) -> None:
        """Call this when the cache that the graphs point to has moved."""
        self._buckets = {}
        self._pool = None

    def give_up(self, reason: str) -> None:
        self.failure = reason
        self.clear()
        warnings.warn(f"Decoding goes on without a CUDA graph: {reason}", TimWarning, stacklevel=2)

    def __call__(self, ids: Tensor, positions: Tensor, tables: Tensor) -> Tensor:
        if self._is_fatal:
            raise TimError(self.failure)
        if self.failure:
            return self._decode(ids, positions, tables)
        rows, width = shape = _bucket(len(ids), _BATCH_BASE), _bucket(tables.shape[1], _TABLE_BASE)
        inputs, replay = self._buckets.get(shape, ([], None))
        inputs = inputs or [ids.new_zeros(rows), ids.new_zeros(rows), ids.new_zeros((rows, width))]
        for static, values in zip(inputs, (ids, positions, tables), strict=True):
            static.zero_()[tuple(map(slice, values.shape))] = values  # spare rows decode position 0 of block 0
        if replay:
            return replay()[: len(ids)]
        step = functools.partial(self._decode, *inputs)
        expected = step()[: len(ids)]  # also compiles the kernels and allocates the cache
        try:
            replay = self._capture(step)
            if _same_bits(replay()[: len(ids)], expected):
                self._buckets[shape] = inputs, replay
            # The graph has written its own keys, values and routes. The step writes them again, and reads all others.
            elif _same_bits(step()[: len(ids)], expected):
                self.give_up("its logits differ")
            else:
                self._stop("its logits differ, and it has damaged the KV cache")
        except _NotCapturedError as error:
            self.give_up(str(error))
        except RuntimeError as error:
            self._stop(_first_line(error))
        return expected

    def _stop(self, reason: str) -> NoReturn:
        self._is_fatal = True
        self.failure = (
            f"a CUDA graph of the decode step failed, and this process cannot safely go on using the GPU: {reason}. "
            "Start again without graphs: in veRL, set actor_rollout_ref.rollout.enforce_eager=true"
        )
        self.clear()
        raise TimError(self.failure)

    def _capture(self, step: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        problem = None
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._stream = self._stream or torch.cuda.Stream(self._device)
        # torch's own context stays on the capturing stream if the capture cannot be ended, so one goes around it.
        # A server's other threads use CUDA too, and by default any of their calls would invalidate the capture.
        with torch.cuda.stream(self._stream), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):  # type: ignore[arg-type]
            try:
                logits = step()
            except RuntimeError as error:
                problem = _first_line(error)
        if problem is not None:
            raise _NotCapturedError(problem)

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def _same_bits(left: Tensor, right: Tensor) -> bool:
    """A NaN is the model's fault, and not the graph's."""
    return left.view(torch.uint8).equal(right.view(torch.uint8))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _bucket(size: int, base: int) -> int:
    return base * _bucket(-(-size // base), base) if size > 1 else 1
