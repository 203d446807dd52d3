"""The built-in engine's recurrent states: a row for each running request, in every Gated DeltaNet layer."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tim_plugin.engine.request import Request
from tim_plugin.exact.deltanet import state_shapes
from tim_plugin.exact.recurrence import Segments, States


class StatePool:
    """It grows with the most requests that have run at once."""

    def __init__(self) -> None:
        self._rows: dict[Request, int] = {}
        self._free: list[int] = []
        self._tensors: dict[Any, list[Tensor]] = {}
        self._segments: Segments | None = None

    def begin_step(self, requests: Sequence[Request], sizes: Sequence[int], positions: Tensor) -> None:
        """Each of `requests` has `sizes` of the step's tokens, in this order."""
        for request in requests:
            if request not in self._rows:
                self._rows[request] = self._free.pop() if self._free else len(self._rows)
        rows = positions.new_tensor([self._rows[request] for request in requests])
        self._segments = Segments.of_step(positions.new_tensor([0, *accumulate(sizes)]), rows, positions)

    def states(self, layer: Any) -> States:
        assert self._segments is not None
        needed = len(self._rows) + len(self._free)
        old = self._tensors.get(layer)
        if old is None or len(old[0]) < needed:
            rows = 1 << (needed - 1).bit_length()
            grown = [layer.A_log.new_zeros((rows, *shape), dtype=torch.float32) for shape in state_shapes(layer)]
            for new, kept in zip(grown, old or (), strict=False):
                new[: len(kept)] = kept
            self._tensors[layer] = grown
        return States(self._segments, *self._tensors[layer])

    def release(self, requests: Iterable[Request]) -> None:
        self._free += [self._rows.pop(request) for request in requests if request in self._rows]

    def free_memory(self) -> None:
        """Call this when no request is running."""
        self._tensors.clear()
        self._free.clear()
