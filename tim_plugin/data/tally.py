"""Sums and maxima that stay on the device until they are read, and that merge exactly."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Sums = dict[str, float]
# A float32 dot product of this many terms is good to about six digits, and exact for counts.
_DOT_TOKENS = 1 << 20


def _is_peak(name: str) -> bool:
    return name.endswith("_max") and "/" not in name  # what follows a slash is a user's name


class Tally:
    """Collects named totals. A name that ends in `_max` keeps the largest value instead."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor) -> None:
        """Fold in `values`, shaped [rows, tokens] or [rows, 1]. The latter are held, and must not change."""
        reduce = torch.amax if _is_peak(name) else torch.sum
        self._parts[name].append(values if values.shape[1:] == (1,) else reduce(values, -1, keepdim=True))

    def add_product(self, name: str, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
        """`add` of `scale * left * right`."""
        if left.is_cpu and left.numel() <= _DOT_TOKENS and (left.shape, left.dtype) == (right.shape, right.dtype):
            totals = left.flatten().dot(right.flatten()).view(1, 1)  # a third of the work
        else:
            totals = (left * right).sum(-1, keepdim=True)
        self._parts[name].append(totals if scale == 1 else totals * scale)

    def read(self) -> Sums:
        """All totals, in one transfer from the device. Rows are combined in float64."""
        if not self._parts:
            return {}
        rows = {name: torch.cat(parts).double() for name, parts in self._parts.items()}
        totals = torch.stack([values.max() if _is_peak(name) else values.sum() for name, values in rows.items()])
        return dict(zip(rows, totals.tolist(), strict=True))


def merge(parts: Iterable[Mapping[str, float]]) -> Sums:
    """The totals of several ranks, micro-batches or updates, as if they had been one batch."""
    merged: Sums = {}
    for part in parts:
        for name, value in part.items():
            if name not in merged:
                merged[name] = value
            else:
                merged[name] = max(merged[name], value) if _is_peak(name) else merged[name] + value
    return merged
