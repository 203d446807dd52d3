"""Runs veRL's fused log-prob kernels, unchanged, in Triton's interpreter. Needs TRITON_INTERPRET=1."""

import contextlib
import functools
import types

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def install(kernels):
    interpreter.InterpreterBuilder.create_dot = _dot
    stream = types.SimpleNamespace(record_event=id, wait_event=id)
    kernels.get_torch_device = lambda: types.SimpleNamespace(
        Stream=lambda _: stream, Event=object, current_stream=lambda: stream, stream=contextlib.nullcontext
    )
    for name in ("efficient_entropy_forward", "efficient_entropy_backward"):
        setattr(kernels, name, _as_if_on_cuda(getattr(kernels, name)))


def _dot(_builder, left, right, sums, *_):
    """The interpreter's own would multiply bf16's bit patterns as whole numbers."""
    assert left.dtype.scalar == right.dtype.scalar == tl.bfloat16
    left, right = ((each.data.astype(np.uint32) << 16).view(np.float32) for each in (left, right))
    return interpreter.TensorHandle(np.matmul(left, right, dtype=sums.data.dtype) + sums.data, sums.dtype.scalar)


def _as_if_on_cuda(function):
    @functools.wraps(function)
    def call(*args):
        torch.Tensor.is_cuda = True
        try:
            return function(*args)
        finally:
            del torch.Tensor.is_cuda

    return call
