"""Takes the sums on a GPU with one Triton kernel for each tensor. In torch they take ten times the bytes."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tim_plugin import fused
from tim_plugin.guard.weights.device_sums import WAITING, DeviceSums
from tim_plugin.guard.weights.sums import BLOCKS, CODES, SAMPLES, ChecksumLayout

Kernel = Callable[[Tensor, ChecksumLayout, Tensor, int], None]
# More than one program each way, and no whole number of tiles.
_PROBE = (2, 272, 304)


class FusedSums(DeviceSums):
    def __init__(self, layout: ChecksumLayout, device: torch.device, kernel: Kernel) -> None:
        super().__init__(layout, device)
        self._kernel = kernel
        self._device = device
        self._span = len(layout.dtypes) * (layout.height + layout.width)
        self._slab: Tensor | None = None
        self._used = 0

    def add(self, stack: Tensor) -> int:
        count = stack.shape[0]
        if self._slab is None or self._used + count > self._slab.shape[0]:
            self._fold()
            size = max(count, WAITING // self._span), self._span + SAMPLES
            self._slab = torch.zeros(size, dtype=torch.int32, device=self._device)
        self._kernel(stack, self._layout, self._slab, self._used)
        self._used += count
        self._count += count
        return self._count - count

    def _fold(self) -> None:
        if self._slab is not None:
            lines, sample = self._slab.narrow(0, 0, self._used).split([self._span, SAMPLES], 1)
            by_row, by_column = lines.unflatten(1, (len(self._layout.dtypes), -1)).split(list(self._layout[:2]), 2)
            self._lines.append((by_row, by_column, sample.view(torch.float32)))
            self._slab = None
            self._used = 0
        super()._fold()


def sums_for(stack: Tensor, layout: ChecksumLayout) -> DeviceSums:
    """The sums are fused where that is known to give what torch does."""
    kernel = find_kernel(stack, layout)
    if kernel:
        return FusedSums(layout, stack.device, kernel)
    return DeviceSums(layout, stack.device)


def find_kernel(stack: Tensor, layout: ChecksumLayout) -> Kernel | None:
    if fused.can_be_fused(stack) and CODES.keys() >= {layout.own, *layout.dtypes}:
        return checked_kernel(stack.device, layout.own, layout.dtypes)
    return None


@functools.cache
def checked_kernel(device: torch.device, own: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> Kernel | None:
    """Returns the kernel, once it has agreed with torch on this device. Wrong sums would stop a healthy run."""
    layout = ChecksumLayout(*_PROBE[1:], own, dtypes, BLOCKS, _PROBE[1:2])
    stack = torch.randn(_PROBE, generator=torch.Generator().manual_seed(0), device="cpu").to(device, own)

    def agrees() -> bool:
        both = FusedSums(layout, device, _kernel()), DeviceSums(layout, device)
        for sums in both:
            sums.add(stack)
        return torch.equal(*(torch.cat(sums.words()) for sums in both))

    if fused.passes(f"Fingerprints of {own} on {device}", agrees):
        return _kernel()
    return None


def _kernel() -> Kernel:
    from tim_plugin.guard.weights.triton_sums import add_lines

    return add_lines
