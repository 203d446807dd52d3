"""Arithmetic on a CPU: quantised weights, 16-bit types that the processor lacks, and quick float32 products."""

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from tim_plugin.hf.types import Model

# The largest magnitude that each format holds.
QUANTIZATIONS = {"fp8": 448.0, "int8": 127.0, "int4": 7.0}
# Quantised rollouts leave the embeddings, the output head and the routers in full precision.
UNQUANTIZED = re.compile(r"embed|\bwte\b|\bwpe\b|lm_head|router|\bgate\.weight")
# A smaller weight does not repay a call to oneDNN. A 16-bit one is widened in blocks that stay in the cache.
_ONEDNN_WIDTH = 256
_WIDENED_ELEMENTS = 1 << 20


def quantize(weight: Tensor, scheme: str, dim: int = -1) -> Tensor:
    """Returns the values that `weight` takes when stored in `scheme`, with one scale for each slice along `dim`."""
    weight = weight.float()
    scale = weight.abs().amax(dim, keepdim=True).clamp(min=1e-12) / QUANTIZATIONS[scheme]
    scaled = weight / scale
    return (scaled.to(torch.float8_e4m3fn).float() if scheme == "fp8" else scaled.round()) * scale


@functools.cache
def has_native_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


@functools.cache
def _has_native_float16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


class _MatmulInFloat32(TorchFunctionMode):
    """16-bit kernels accumulate in float32 and round once. So does this, 5 to 40 times as fast under AVX2."""

    def __init__(self, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Tensor:
        if func in (torch.nn.functional.linear, torch.addmm) and not kwargs and args[0].dtype == self.dtype:
            if func is torch.nn.functional.linear and _suits_onednn(args[1]):
                return _onednn_linear(*args)
            return func(*(None if arg is None else arg.float() for arg in args)).to(self.dtype)
        return func(*args, **(kwargs or {}))


def _suits_onednn(weight: Tensor) -> bool:
    is_large = weight.dim() == 2 and weight.shape[1] >= _ONEDNN_WIDTH
    return is_large and weight.is_cpu and torch.backends.mkldnn.is_available() and not torch.is_grad_enabled()


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` in float32, with no gradient.

    torch's own calls MKL, which has half the speed on AMD's AVX-512.
    """
    wide_inputs = inputs.float()
    if weight.dtype == torch.float32:
        rows = len(weight)
    else:
        rows = max(_WIDENED_ELEMENTS // weight.shape[1], 1)
    blocks = []
    for start in range(0, len(weight), rows):
        block = weight[start : start + rows].float()
        block_bias = None if bias is None else bias[start : start + rows].float()
        product = torch.ops.mkldnn._linear_pointwise(wide_inputs, block, block_bias, "none", [], "")
        blocks.append(product.to(inputs.dtype))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether `dtype` is a 16-bit type that this processor has no instructions for."""
    is_native = {torch.bfloat16: has_native_bf16, torch.float16: _has_native_float16}.get(dtype)
    return device.type == "cpu" and is_native is not None and not is_native()


def has_quick_bfloat16(device: torch.device) -> bool:
    """Returns whether products in bfloat16 are known to be quicker there than in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and not is_emulated(device, torch.bfloat16)


def fast_matmul(model: Model) -> AbstractContextManager[object]:
    """Returns a context in which `model` runs at a usable speed on this processor.

    On a GPU it keeps attention off cuDNN, which builds a plan for each new length, and so for each decode step.
    """
    if model.device.type == "cuda":
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    if is_emulated(model.device, model.dtype):
        return _MatmulInFloat32(model.dtype)
    return nullcontext()


def fast_float32_matmul(model: Model) -> AbstractContextManager[object]:
    """Returns a context in which a model that computes in float32 on a CPU does so through oneDNN, if it is large
    enough.
    """
    if _suits_onednn(model.get_input_embeddings().weight):
        return _MatmulInFloat32(torch.float32)
    return nullcontext()
