"""Checksums of a stack of matrices. They add up, so those of a fused or sharded tensor follow from its parts'."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MODULUS = 1 << 32
# Each rank's shard is a run of these blocks, for any tensor-parallel size that divides their number.
BLOCKS = 16
# Values of each matrix that are kept, a prime number of columns apart.
SAMPLES = 8
SAMPLE_STRIDE = 7919
# The dtypes that the Triton kernel knows, by their numbers there.
CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}

Array = NDArray[np.int64]


class Sums(NamedTuple):
    """These are sums of the elements' hashes, modulo 2³². Each array has a row for each matrix."""

    # Weighted by the element's row, and by its column.
    moments: Array
    # Over equal blocks of rows, and of columns.
    rows: Array
    columns: Array
    # Over the runs of rows of which a fused tensor is known to consist.
    segments: Array

    @property
    def total(self) -> Array:
        if self.rows.shape[1] == 1:
            return self.rows[:, 0]
        return self.rows.sum(1) % MODULUS

    def turned(self) -> "Sums":
        return Sums(self.moments[:, ::-1], self.columns, self.rows, self.total[:, None])

    def select(self, matrices: list[int]) -> "Sums":
        return Sums(self.moments[matrices], self.rows[matrices], self.columns[matrices], self.segments[matrices])


class ChecksumLayout(NamedTuple):
    """Says which sums are taken of a matrix.

    They come as 32-bit words: `Sums` for each of `dtypes`, then the sample.
    """

    height: int
    width: int
    own: torch.dtype
    dtypes: tuple[torch.dtype, ...]
    blocks: int
    segments: tuple[int, ...]

    @property
    def spans(self) -> tuple[int, int, int, int]:
        """Returns the words in each field of `Sums`."""
        return 2, math.gcd(self.height, self.blocks), math.gcd(self.width, self.blocks), len(self.segments)

    @property
    def words(self) -> int:
        return len(self.dtypes) * sum(self.spans) + SAMPLES


def hashes(values: Tensor) -> Tensor:
    """Returns 2b² + b of each element's bits b.

    No two values share one, zero has 0, and a wider dtype changes nothing.
    """
    if values.dtype == torch.bfloat16:
        bits = values.view(torch.int16).int()
    elif values.is_floating_point():
        word = values.float().view(torch.int32)
        bits = (word >> 16).add_(word, alpha=1 << 16)
    else:
        bits = values.to(torch.int32, copy=True)
    return bits.addcmul_(bits, bits, value=2)
