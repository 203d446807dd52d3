"""Sets up the process of a command that runs a model, before torch is imported. A library may not do these things."""

import ctypes
import gc
import os
import platform
import sys

# OpenMP's idle threads spin 300,000 times by default. On a busy machine they keep the working one off its core.
_SPINS = "1000"
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. By default each large tensor is mapped, faulted in and given back.
_MALLOC_OPTIONS = {-1: 1 << 30, -3: 1 << 28}
# Importing torch and transformers makes millions of objects that are never garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def tune_process(keeps_memory: bool = False) -> None:
    """Does nothing in a program that has already imported torch, and so is not ours alone.

    A process that `keeps_memory` reuses freed tensors' pages. Its heap fragments, so that suits only bounded work.
    """
    if "torch" in sys.modules:
        return
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if keeps_memory and platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
