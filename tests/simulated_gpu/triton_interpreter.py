"""Triton's kernels run in its interpreter, under TRITON_INTERPRET=1."""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def install():
    # The interpreter would copy each argument to the host and back. This device's memory is already there.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    interpreter.InterpreterBuilder.create_dot = _dot


def _dot(_builder, left, right, sums, *_):
    """A tensor core. On some processors numpy's own product rounds a row by its place."""
    product = np.einsum("...ik,...kj->...ij", _numbers(left), _numbers(right), dtype=sums.data.dtype)
    return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)


def _numbers(tile):
    """The interpreter holds bf16 as bit patterns."""
    if tile.dtype.scalar == tl.bfloat16:
        return (tile.data.astype(np.uint32) << 16).view(np.float32)
    return tile.data
