"""Takes the sums of a tensor in the host's memory with sums.c. In torch they take five passes over the cache."""

import ctypes
import functools
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.exact.backends import compiler
from tim_plugin.guard.weights.sums import CODES, ChecksumLayout

_SOURCE = Path(__file__).with_name("sums.c")
# It builds in under a second. A compiler that hangs must not hold up a sync.
_BUILD_SECONDS = 30


def take_words(stack: Tensor, layout: ChecksumLayout) -> NDArray[np.uint32] | None:
    """A row of `layout`'s words for each matrix, or None where torch has to take them."""
    is_plain = stack.is_cpu and type(stack).__torch_dispatch__ is Tensor.__torch_dispatch__
    matrix_step, row_step, column_step = stack.stride()
    if not (is_plain and (column_step == 1 or layout.width == 1) and stack.data_ptr()):
        return None
    if not ((fields := _fields(layout)) and (kernel := _kernel())):
        return None
    count = stack.shape[0]
    size = layout.own.itemsize
    words = np.zeros((count, layout.words), np.uint32)
    place = stack.data_ptr(), count, matrix_step * size, row_step * size
    return words if kernel(fields, *place, words.ctypes.data, torch.get_num_threads()) else None


@functools.lru_cache(1024)
def _fields(layout: ChecksumLayout) -> bytes | None:
    """The kernel's struct, if it knows these dtypes."""
    if not CODES.keys() >= {layout.own, *layout.dtypes}:
        return None
    sizes = layout.height, layout.width, CODES[layout.own], *layout.spans[1:], len(layout.dtypes)
    return np.array([*sizes, *map(CODES.get, layout.dtypes), *layout.segments], np.int64).tobytes()


def load() -> ctypes.CDLL | None:
    """None on a machine that cannot build, keep or load it."""
    try:
        return compiler.load(_SOURCE, "sums", ["-O3", *compiler.instruction_flags()], _BUILD_SECONDS)
    except (TimError, OSError, RuntimeError, subprocess.SubprocessError):
        return None


@functools.cache
def _kernel() -> Callable[..., int] | None:
    if not (library := load()):
        return None
    kernel = library.tim_sums
    kernel.argtypes = [ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_int64]
    return kernel
