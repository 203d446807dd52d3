"""Groups rows of like length, so that work on [rows, tokens] tensors follows the real tokens and not the padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# On a CPU, this many tokens at a time keep the temporaries in the cache, and the calls few.
CHUNK_TOKENS = 1 << 20


class Chunk(NamedTuple):
    """Some rows of a batch, and the length that they are padded to."""

    rows: Sequence[int]
    width: int


def in_order(rows: int, width: int) -> list[Chunk]:
    step = max(1, CHUNK_TOKENS // width)
    return [Chunk(range(start, min(start + step, rows)), width) for start in range(0, rows, step)]


def by_length(lengths: Sequence[int]) -> list[Chunk]:
    """Sorts longest first, so that each chunk's rows are padded to little more than their own length."""
    if len(lengths) * max(lengths) <= CHUNK_TOKENS:
        return [Chunk(range(len(lengths)), max(*lengths, 1))]
    order = np.argsort(np.negative(lengths), kind="stable").tolist()
    chunks = []
    start = 0
    while start < len(order):
        width = max(lengths[order[start]], 1)
        chunks.append(Chunk(order[start : start + max(1, CHUNK_TOKENS // width)], width))
        start += len(chunks[-1].rows)
    return chunks
