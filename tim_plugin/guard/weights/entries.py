"""What a fingerprint holds of one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from tim_plugin.guard.weights.sums import MODULUS, Sums

# Blocks for each of 36,000 experts' matrices would be most of a fingerprint, so a layer's experts share them in this
# many pools. Each rank holds whole pools, for any expert-parallel size that divides their number.
POOLS = 16


@dataclass(frozen=True, eq=False)
class Entry:
    """One tensor, as a matrix. A layer's experts make one entry, whether they came packed or one by one."""

    shape: tuple[int, int]
    dtype: str
    # By dtype: the tensor's own, and each that it was rounded to.
    sums: dict[str, Sums]
    # A few values of each matrix, in bfloat16, which tell how far an update has moved it.
    sample: NDArray[np.float32]
    segments: tuple[int, ...]
    experts: tuple[int, ...] | None = None
    is_buffer: bool = False
    # The name under which the same memory came first.
    same_as: str | None = None
    # By dtype, the sums of equal runs of experts. Only these then have blocks.
    pools: dict[str, Sums] | None = None

    @property
    def size(self) -> int:
        return len(self.sample) * math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * getattr(torch, self.dtype).itemsize

    def select(self, rows: Sequence[int]) -> "Entry":
        rows = list(rows)
        sums = {dtype: each.select(rows) for dtype, each in self.sums.items()}
        experts = self.experts and tuple(self.experts[row] for row in rows)
        return replace(self, sums=sums, sample=self.sample[rows], experts=experts, pools=self._pools_of(rows))

    def with_pools(self) -> "Entry":
        pools = math.gcd(len(self.sample), POOLS)
        sums = {}
        for dtype, each in self.sums.items():
            total = each.total[:, None]
            sums[dtype] = Sums(each.moments, total, total, each.segments)
        return replace(self, sums=sums, pools={dtype: pooled(each, pools) for dtype, each in self.sums.items()})

    def _pools_of(self, rows: list[int]) -> dict[str, Sums] | None:
        """None unless `rows` are whole pools."""
        if not self.pools:
            return None
        size = len(self.sample) // len(next(iter(self.pools.values())).rows)
        pools = [row // size for row in rows[::size]]
        if rows != [pool * size + place for pool in pools for place in range(size)]:
            return None
        return {dtype: each.select(pools) for dtype, each in self.pools.items()}


def pooled(sums: Sums, pools: int) -> Sums:
    """Each expert has its own weight, so that they cannot trade places. It is odd, so that no bit is shifted out."""
    weights = 2 * np.arange(len(sums.rows) // pools) + 1
    return Sums(*(weights @ each.reshape(pools, len(weights), -1) % MODULUS for each in sums))
