"""Decides whether a Triton kernel may stand in for torch's operations on a device."""

from collections.abc import Callable

import torch
from torch import Tensor

from tim_plugin.log import logger


def can_be_fused(values: Tensor) -> bool:
    """No kernel can read the memory of a subclass, such as a fake or a quantised tensor."""
    return values.is_cuda and type(values).__torch_dispatch__ is Tensor.__torch_dispatch__


def passes(work: str, agrees_with_torch: Callable[[], bool]) -> bool:
    """Tries a kernel on a probe. If it fails or disagrees, the log says that `work` is done in torch."""
    try:
        if agrees_with_torch():
            return True
        reason = "its results differ from torch's"
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # Triton is missing, or raises whatever its compiler or its driver does
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
    logger.info("%s are taken in torch, which is slower. Triton's kernel: %s", work, reason)
    return False
