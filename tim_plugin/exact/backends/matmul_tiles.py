"""The tile in which the CUDA matmul takes a product.

Tensor cores add a dot product's terms 16 at a time, in order, so a tile's size changes no bit. That has been checked on
Hopper, by `make gpu`, and only there does the tile follow the batch.
"""

import functools
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    M: int
    N: int
    K: int
    num_warps: int
    num_stages: int


# Largest first. A small batch needs narrow tiles, or most of the GPU reads no weights.
HOPPER = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 32, 128, 4, 6),
    Tile(64, 16, 128, 4, 8),
)
# About three quarters of its multiprocessors.
_ENOUGH_PROGRAMS = 96


@functools.lru_cache(4096)
def choose(device: torch.device, element_size: int, rows: int, columns: int, groups: int) -> Tile:
    """`groups` is the number of experts, or 0."""
    if element_size != 2 or not is_hopper(device):
        return Tile(64 if groups else 128, 128, 128 // element_size, 8, 3)
    for tile in HOPPER:
        is_half_empty = tile.M > 64 and 2 * rows <= tile.M * max(groups, 1)
        programs = max(-(-rows // tile.M), min(rows, groups)) * -(-columns // tile.N)
        if not is_half_empty and 2 * columns > tile.N and programs >= _ENOUGH_PROGRAMS:
            return tile
    return HOPPER[-1]


def is_hopper(device: torch.device) -> bool:
    """ROCm numbers its cards too."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
