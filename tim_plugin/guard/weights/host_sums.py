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
from tim_plugin.guard.weights.sums import CODES, Cut

_SOURCE = Path(__file__).with_name("sums.c")
# It builds in under a second. A compiler that hangs must not hold up a sync.
_BUILD_SECONDS = 30


def take_words(stack: Tensor, cut: Cut) -> NDArray[np.uint32] | None:
    """A row of `cut`'s words for each matrix, or None where torch has to take them."""
    is_plain = stack.is_cpu and type(stack).__torch_dispatch__ is Tensor.__torch_dispatch__
    matrix_step, row_step, column_step = stack.stride()
    if not (is_plain and (column_step == 1 or cut.width == 1) and stack.data_ptr()):
        return None
    if not ((fields := _fields(cut)) and (kernel := _kernel())):
        return None
    count, size = stack.shape[0], cut.own.itemsize
    words = np.zeros((count, cut.words), np.uint32)
    place = stack.data_ptr(), count, matrix_step * size, row_step * size
    return words if kernel(fields, *place, words.ctypes.data, torch.get_num_threads()) else None


@functools.lru_cache(1024)
def _fields(cut: Cut) -> bytes | None:
    """The kernel's struct, if it knows these dtypes."""
    if not CODES.keys() >= {cut.own, *cut.dtypes}:
        return None
    sizes = cut.height, cut.width, CODES[cut.own], *cut.spans[1:], len(cut.dtypes)
    return np.array([*sizes, *map(CODES.get, cut.dtypes), *cut.segments], np.int64).tobytes()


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
