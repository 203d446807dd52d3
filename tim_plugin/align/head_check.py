"""Tells whether an output head really runs in float32, from its numbers and not from a setting."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tim_plugin.hf.structure import find_head

# bf16 logits above 1/32 in size, and float16 ones above 1/4, are whole multiples of this.
_GRID = 2.0**-12
# float32 log-probs keep a gap to within this share of a step. By chance, one gap in 25 lies that near the grid.
_ON_GRID = 0.02
# With this many gaps, half of them on the grid by chance happens less than once in 5,000 times.
_LEAST_GAPS = 8
# Servers send -9999 for a token that top-k or top-p removed.
_FILLER_BELOW = -9000


@dataclass
class HeadWatch:
    """`float32` is None until the head runs, as it never does under a fused log-prob kernel."""

    float32: bool | None = None


@contextmanager
def watch_lm_head(model: nn.Module) -> Iterator[HeadWatch]:
    """Look at what the head returns in the forward passes inside. It adds no pass of its own, so no collective."""
    watch = HeadWatch()

    def look(_: nn.Module, args: object, logits: Tensor) -> None:
        watch.float32 = watch.float32 is not False and logits_are_float32(logits)

    with find_head(model).register_forward_hook(look):
        yield watch


def logits_are_float32(logits: Tensor) -> bool:
    """Returns False for 16-bit logits, also after a cast: they leave the last 13 bits of a float32 empty."""
    if logits.element_size() < 4:
        return False
    sample = logits.detach()[..., :256].float().contiguous()
    return bool((sample.view(torch.int32) & 0x1FFF).any())


def log_probs_are_float32(top_two: Tensor, temperature: float = 1.0) -> bool | None:
    """Returns whether an engine's head is float32, from its two highest log-probs at each position, [positions, 2].

    Their gap is the gap of two logits, which a 16-bit head puts on a coarse grid. `temperature` is the one that
    the log-probs include. None with too few positions. An engine that scales or soft-caps 16-bit logits
    after widening them moves them off the grid, and passes for float32.
    """
    steps = (top_two[:, 0].double() - top_two[:, 1].double()) * temperature / _GRID
    steps = steps[steps.isfinite() & (top_two > _FILLER_BELOW).all(-1)]
    if len(steps) < _LEAST_GAPS:
        return None
    return bool(((steps - steps.round()).abs() < _ON_GRID).double().mean() < 0.5)
