"""Compiles Triton kernels for GPUs that are not here, in place of launching them."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TYPES = {
    **{torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"},
    **{torch.int64: "*i64", torch.int32: "*i32", torch.int16: "*i16", int: "i32", float: "fp32"},
}
# What a block may use, in KiB, by the card's capability.
SHARED_MEMORY = {80: 163, 90: 227}


@contextmanager
def building(capabilities=tuple(SHARED_MEMORY)):
    """Yields a list, to which each launch inside adds its binaries."""
    binaries = []

    def build(kernel, *arguments, **constants):
        """With the arguments of the real launch, specialised as Triton would."""
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        signature = {}
        aligned = {}
        for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
            is_special = not parameter.do_not_specialize
            is_whole = type(value) is int
            if parameter.is_constexpr or value is None or (is_special and is_whole and value == 1):
                constants[parameter.name] = value
                continue
            signature[parameter.name] = TYPES[getattr(value, "dtype", type(value))]
            if is_special and (torch.is_tensor(value) or (is_whole and value % 16 == 0)):
                aligned[index,] = [["tt.divisibility", 16]]
        signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
        for capability in capabilities:
            target = GPUTarget("cuda", capability, 32)
            binary = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
            assert binary.asm["cubin"]
            assert binary.metadata.shared <= SHARED_MEMORY[capability] * 1024
            binaries.append(binary)

    with mock.patch.object(triton.JITFunction, "__getitem__", lambda kernel, _grid: partial(build, kernel)):
        yield binaries
