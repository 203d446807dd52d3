"""Imported by veRL in every process of a test run. Multiplies bf16 matrices in float32, as tensor cores do.

On a processor without bf16 instructions, torch's own kernel makes a backward pass forty times as slow.
"""

import torch

_library = torch.library.Library("aten", "IMPL")


def _mm(left, right):
    dtype = torch.float32 if left.dtype == torch.bfloat16 else left.dtype
    product = left.new_empty(len(left), right.shape[1], dtype=dtype)
    return torch.mm(left.to(dtype), right.to(dtype), out=product).to(left.dtype)


_library.impl("mm", _mm, "CPU")
