"""The trace of a vision tower and its projector, whose tensors have patches where the language model's have tokens."""

import re

import torch
from torch import Tensor

from tim_plugin.doctor.locate.hooks import Spot
from tim_plugin.doctor.locate.sites import PROJECTOR
from tim_plugin.doctor.locate.traces import Trace

_PATCHES = 256
_BLOCK_INPUT = re.compile(r"\.\d+/\d+/in/")


def patch_layout(values: Tensor) -> tuple[int, Tensor]:
    """The patches are in the longest dimension but the last."""
    dim = max(range(values.dim() - 1), key=values.size)
    return dim, torch.arange(values.shape[dim])


class TowerTrace:
    """The first patches are compared at every module.

    The rest are kept at each block's input and in the projector, or their rounding would add up and reach the text.
    """

    def __init__(self) -> None:
        self.first = Trace(torch.arange(_PATCHES))
        self._whole: dict[str, Tensor] = {}

    def record(self, spot: Spot, values: Tensor) -> None:
        self.first.record(patch_layout, spot, values)
        if spot.layer == PROJECTOR or _BLOCK_INPUT.search(spot.key):
            self._whole[spot.key] = values.to("cpu", copy=True)

    def with_rest(self, spot: Spot, values: Tensor) -> Tensor:
        """Returns `values`, with the recorded ones in the patches that are not compared."""
        whole = self._whole.get(spot.key)
        if whole is None or whole.shape != values.shape:
            return values
        dim, patches = patch_layout(values)
        is_compared = (patches < _PATCHES).view(-1, *[1] * (values.dim() - dim - 1))
        return values.where(is_compared.to(values.device), whole.to(values))
