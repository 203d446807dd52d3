"""Matrix products of 16-bit factors that are added up, and left, in float32.

Tensor cores do that by themselves. A CPU has no such kernel, and widens its factors a block at a time.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from tim_plugin.errors import TimError

LOW_PRECISION = (torch.bfloat16, torch.float16)
# Where the weight has to be widened, this many of its elements are at a time.
_BLOCK_ELEMENTS = 2**21


@functools.cache
def has_mixed_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether torch's products can give float32 from `dtype` factors here."""
    if device.type == "cpu" or dtype not in LOW_PRECISION:
        return False
    probe = torch.ones(8, 8, device=device, dtype=dtype)
    try:
        total = torch.mm(probe, probe, out_dtype=torch.float32)
        torch.addmm(total, probe, probe, out_dtype=torch.float32, out=total)
    except torch.cuda.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def require_tensor_cores(weight: Tensor) -> None:
    """Training needs them, since products in float32 would take an accelerator over ten times as long."""
    is_accelerator = weight.is_cuda or weight.device.type == "npu"
    if is_accelerator and weight.dtype in LOW_PRECISION and not has_mixed_mm(weight.device, weight.dtype):
        raise TimError(
            f"fp32_lm_head and fp32_router multiply {weight.dtype} into float32, which torch {torch.__version__} "
            "cannot do on this device. Use torch 2.8 or later, and for bfloat16 an A100 or newer; or switch them off"
        )


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def factor_dtype(weight: Tensor) -> torch.dtype:
    """Returns the type in which values meet `weight`. Tensor cores need a float32 gradient rounded to the weight's
    type; a stock head's backward pass rounds it too.
    """
    if has_mixed_mm(weight.device, weight.dtype):
        return weight.dtype
    return torch.float32


def as_factor(values: Tensor, weight: Tensor) -> Tensor:
    return values.to(factor_dtype(weight))


def matmul32(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` in float32, each from `as_factor`."""
    if left.dtype == torch.float32:
        return left @ right
    return torch.mm(left, right, out_dtype=torch.float32)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Computes `total += matmul32(left, right)`, with no temporary."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def vocabulary_blocks(weight: Tensor, rows: int | None = None) -> Iterator[slice]:
    """Returns slices of at most `rows` rows of `weight`, and small enough to widen where that is needed."""
    rows = rows or len(weight)
    if not has_mixed_mm(weight.device, weight.dtype):
        rows = min(rows, max(1, _BLOCK_ELEMENTS // weight.shape[1]))
    return (slice(start, min(start + rows, len(weight))) for start in range(0, len(weight), rows))
