"""Sums and maxima that stay on the device until they are read, and that merge exactly."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Sums = dict[str, float]
# A float32 dot product of this many terms is good to about six digits, and exact for counts.
_DOT_TOKENS = 1 << 20
# Past this many, a name's parts are folded into one, so that totals that nobody reads stop growing.
_MOST_PARTS = 1024


def _is_peak(name: str) -> bool:
    return name.endswith("_max") and "/" not in name  # what follows a slash is a user's name


class MetricAccumulator:
    """Collects named totals. A name that ends in `_max` keeps the largest value instead."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor) -> None:
        """Fold in `values`, shaped [rows, tokens] or [rows, 1]. The latter are held, and must not change."""
        reduce = torch.amax if _is_peak(name) else torch.sum
        self._append(name, values if values.shape[1:] == (1,) else reduce(values, -1, keepdim=True))

    def add_product(self, name: str, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
        """Adds `scale * left * right`."""
        if left.is_cpu and left.numel() <= _DOT_TOKENS and (left.shape, left.dtype) == (right.shape, right.dtype):
            totals = left.flatten().dot(right.flatten()).view(1, 1)  # a third of the work
        else:
            totals = (left * right).sum(-1, keepdim=True)
        self._append(name, totals if scale == 1 else totals * scale)

    def read(self) -> Sums:
        """Returns all totals, in one transfer from the device. Rows are combined in float64."""
        if not self._parts:
            return {}
        totals = torch.stack([self._total(name) for name in self._parts])
        return dict(zip(self._parts, totals.tolist(), strict=True))

    def _append(self, name: str, part: Tensor) -> None:
        self._parts[name].append(part)
        if len(self._parts[name]) > _MOST_PARTS:
            self._parts[name] = [self._total(name).view(1, 1)]

    def _total(self, name: str) -> Tensor:
        rows = torch.cat(self._parts[name]).double()
        return rows.max() if _is_peak(name) else rows.sum()


def merge(parts: Iterable[Mapping[str, float]]) -> Sums:
    """Returns the totals of several ranks, micro-batches or updates, as if they had been one batch."""
    merged: Sums = {}
    for part in parts:
        for name, value in part.items():
            if name not in merged:
                merged[name] = value
            else:
                merged[name] = max(merged[name], value) if _is_peak(name) else merged[name] + value
    return merged
