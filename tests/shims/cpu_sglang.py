"""Stands in for the two things on SGLang's CPU path that still need CUDA: pinned memory, and sharing tensors."""

import pickle

import torch
from sglang.srt.utils import common


def install(capturer):
    # veRL's weights travel as CUDA IPC handles. A plain pickler puts the values into the same messages instead.
    common.ForkingPickler = pickle.Pickler
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.zeros, torch.tensor = _unpinned(torch.zeros), _unpinned(torch.tensor)
    if hasattr(capturer, "ALLOC_MEMORY_FUNCS"):  # newer versions
        capturer.ALLOC_MEMORY_FUNCS["cpu"] = lambda size, dtype, **_: torch.empty(size, dtype=dtype)


def _unpinned(allocate):
    return lambda *args, pin_memory=False, **options: allocate(*args, **options)
