"""The operators that only CUDA has, or whose CUDA kernel takes other arguments or other memory than the CPU's."""

import functools
import warnings
from contextlib import contextmanager

import torch

from tests.simulated_gpu import library

_LIBRARY = torch.library.Library("aten", "IMPL")
_aten = torch.ops.aten
_refusals = []


def install():
    for name in (b"convolution", b"convolution_backward"):  # these choose a kernel by the device
        library.load().gpu_run_on_host(b"aten", name)
    with warnings.catch_warnings(action="ignore"):  # of the kernels that these replace
        for overload in ("dtype", "dtype_out"):
            _LIBRARY.impl(f"addmm.{overload}", _addmm, "CUDA")
            _LIBRARY.impl(f"mm.{overload}", functools.partial(_addmm, None), "CUDA")
        for name in ("_softmax", "_log_softmax"):
            _LIBRARY.impl(name, functools.partial(_softmax, getattr(_aten, name)), "CUDA")
        _LIBRARY.impl("histc", _histc, "CUDA")
        _LIBRARY.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")


@contextmanager
def without_mixed_mm():
    """As on the ROCm builds that have `mm(out_dtype=)`, and refuse it."""
    _refusals.append("gemm input type at::BFloat16 and output type float is not supported for ROCm")
    try:
        yield
    finally:
        _refusals.pop()


def _on_host(tensor):
    """Uncounted, like the registers in which a GPU widens a value."""
    return tensor.to("cpu", non_blocking=True).float()


def _addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    if _refusals:
        raise RuntimeError(_refusals[-1])
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"cannot multiply {left.dtype} by {right.dtype} into {out_dtype}")
    if not (left.is_cuda and right.is_cuda):
        raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu in mm")
    with torch.autocast("cpu", enabled=False):
        product = alpha * (_on_host(left) @ _on_host(right))
    if total is not None:
        product += beta * _on_host(total)
    if out is None:
        out = left.new_empty(product.shape, dtype=out_dtype)
    if (out.dtype, out.shape) != (out_dtype, product.shape):
        raise RuntimeError(f"out is {out.dtype} {list(out.shape)}; expected {out_dtype} {list(product.shape)}")
    return out.copy_(product, non_blocking=True)


def _softmax(operator, values, dim, half_to_float):
    values = values.float() if half_to_float else values
    return operator.out(values.contiguous(), dim, False, out=values.new_empty(values.shape))


def _histc(values, bins=100, min=0, max=0):
    """CUDA's takes integers too."""
    return torch.histc(_on_host(values), bins, min, max).to(values.device, values.dtype, non_blocking=True)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """A fused kernel, as on a GPU. The plain formula's scores would swamp every measurement of memory."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    fits_kernel = query.dim() == 4 and query.shape[-1] == value.shape[-1] and not dropout_p
    if not fits_kernel or any(tensor.stride(-1) != 1 for tensor in (query, key, value)):
        return _aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]
    return _FusedAttention.apply(query, key, value, attn_mask, is_causal, scale)


class _FusedAttention(torch.autograd.Function):
    """The mask waits on the host for the backward pass, since FlashAttention takes packed rows without one."""

    @staticmethod
    def forward(ctx, query, key, value, mask, is_causal, scale):
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu
        output, log_mass = kernel(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)
        ctx.save_for_backward(query, key, value, output, log_mass)
        ctx.mask = None if mask is None else mask.to("cpu", non_blocking=True)
        ctx.is_causal = is_causal
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx, grad):
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        mask = None if ctx.mask is None else ctx.mask.to(grad.device, non_blocking=True)
        grads = kernel(grad, *ctx.saved_tensors, 0.0, ctx.is_causal, attn_mask=mask, scale=ctx.scale)
        return *grads, None, None, None
