"""Checksums of a stack of matrices. They add up, so those of a fused or sharded tensor follow from its parts'."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MODULUS = 1 << 32
# A chunk stays in a processor's cache while it is hashed, and keeps a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 25

Array = NDArray[np.int64]


class Sums(NamedTuple):
    """Of the elements' hashes, modulo 2³². Each array has a row for each matrix."""

    # Weighted by the element's row, and by its column.
    moments: Array
    # Over equal blocks of rows, and of columns.
    rows: Array
    columns: Array
    # Over the runs of rows of which a fused tensor is known to consist.
    segments: Array

    @property
    def total(self) -> Array:
        return self.rows.sum(1) % MODULUS


def hashes(values: Tensor) -> Tensor:
    """2b² + b of each element's bits b. No two values share one, zero has 0, and a wider dtype changes nothing."""
    if values.dtype == torch.bfloat16:
        bits = values.view(torch.int16).int()
    elif values.is_floating_point():
        word = values.float().view(torch.int32)
        bits = (word >> 16).add_(word << 16)
    else:
        bits = values.to(torch.int32, copy=True)
    return bits.addcmul_(bits, bits, value=2)


def take_sums(stack: Tensor, dtypes: list[torch.dtype], blocks: int, segments: tuple[int, ...]) -> list[list[Tensor]]:
    """The fields of `Sums` for `stack` rounded to each of `dtypes`, from one pass. They stay on the device."""
    count, height, width = stack.shape
    by_row, by_column = (stack.new_zeros(len(dtypes), count, size, dtype=torch.int32) for size in (height, width))
    chunk = _CPU_CHUNK if stack.is_cpu else _GPU_CHUNK
    matrices, rows = max(chunk // (height * width), 1), max(chunk // width, 1)
    for first in range(0, count, matrices):
        for top in range(0, height, rows):
            part = stack[first : first + matrices, top : top + rows]
            for index, dtype in enumerate(dtypes):
                hashed = hashes(part.to(dtype))
                by_row[index, first : first + matrices, top : top + rows] = _add_up(hashed)
                by_column[index, first : first + matrices] += _add_up(hashed, 1)

    lines = by_row, by_column
    places = (torch.arange(line.size(-1), dtype=torch.int32, device=stack.device) for line in lines)
    fields = [
        torch.stack([_add_up(line * place) for line, place in zip(lines, places, strict=True)], -1),
        *(_add_up(line.unflatten(-1, (math.gcd(line.size(-1), blocks), -1))) for line in lines),
        torch.stack([_add_up(run) for run in by_row.split(list(segments), -1)], -1),
    ]
    return [[field[index] for field in fields] for index in range(len(dtypes))]


def _add_up(values: Tensor, dim: int = -1) -> Tensor:
    return values.sum(dim, dtype=torch.int32)
