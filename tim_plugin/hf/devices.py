"""The device that a command is told to use."""

import torch

from tim_plugin.errors import TimError


def require_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise TimError(f"--device {device} is not available: {error}") from None
