"""Tells whether an output head really runs in float32, from its numbers and not from a setting."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tim_plugin.hf.structure import find_head

# bf16 logits above 1/32 in size, and float16 ones above 1/4, are whole multiples of this.
_GRID = 2.0**-12


@dataclass
class HeadWatch:
    """`float32` is None until the head runs, as it never does under a fused log-prob kernel."""

    float32: bool | None = None


@contextmanager
def watch_lm_head(model: Any) -> Iterator[HeadWatch]:
    """Look at what the head returns in the forward passes inside. It adds no pass of its own, so no collective."""
    watch = HeadWatch()

    def look(_: Any, args: Any, logits: Tensor) -> None:
        watch.float32 = watch.float32 is not False and logits_are_float32(logits)

    with find_head(model).register_forward_hook(look):
        yield watch


def logits_are_float32(logits: Tensor) -> bool:
    """False for 16-bit logits, also after a cast: they leave the last 13 bits of a float32 empty."""
    if logits.element_size() < 4:
        return False
    sample = logits.detach()[..., :256].float().contiguous()
    return bool((sample.view(torch.int32) & 0x1FFF).any())


def log_probs_are_float32(top_two: Tensor, temperature: float = 1.0) -> bool | None:
    """Whether an engine's head is float32, from its two highest log-probs at each position, [positions, 2].

    Their gap is the gap of two logits, which a 16-bit head puts on a coarse grid. `temperature` is the one that
    the log-probs include. None with fewer than 8 positions. An engine that scales or soft-caps 16-bit logits
    after widening them moves them off the grid, and passes for float32.
    """
    steps = (top_two[:, 0].double() - top_two[:, 1].double()) * temperature / _GRID
    steps = steps[steps.isfinite() & (top_two > -9000).all(-1)]
    if len(steps) < 8:
        return None
    return bool(((steps - steps.round()).abs() < 0.02).double().mean() < 0.5)
