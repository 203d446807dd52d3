"""Second-moment trust region (M2PO)."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat
from torch import Tensor

from tim_plugin.corrections.registry import register_correction
from tim_plugin.data.batch import Batch


@register_correction("m2po", needs_policy=lambda options: options["variant"] == "paper")
def m2po(
    batch: Batch, threshold: NonNegativeFloat = 0.04, variant: Literal["mismatch", "paper"] = "mismatch"
) -> Tensor:
    """Drop the fewest tokens, largest m first, so that the mean of m over the eligible rest is ≤ threshold.

    `mismatch`: m = d², every token is eligible, and at least one is kept.
    `paper` (arXiv 2510.01161): m = (log θ - log rollout)², eligible where the ratio has moved with the advantage.
    Of tokens with equal m, the later go first.
    """
    if batch.log_ratio.is_cpu:
        return in_chunks([(range(len(batch.log_ratio)), batch)], threshold, variant)[0]
    return by_sorting(batch, threshold, variant)


def by_sorting(batch: Batch, threshold: float, variant: str) -> Tensor:
    """This is for a GPU, where a sort is quick and a selection would have to wait for each of its steps."""
    moments, eligible = _moments(batch, variant)
    # In ascending order the running mean only grows, so the tokens to keep are a prefix.
    moments, order = moments.masked_fill_(eligible == 0, torch.inf).flatten().sort(stable=True)
    within = (moments.double() - threshold).cumsum(0) <= 0
    if variant == "mismatch":
        within[:1].fill_(True)
    return torch.empty_like(within).scatter_(0, order, within).view(eligible.shape) | (eligible == 0)


def in_chunks(chunks: Iterable[tuple[Sequence[int], Batch]], threshold: float, variant: str) -> list[Tensor]:
    """Returns what to keep of each part of one batch on a CPU, given with the numbers of its rows, in linear time.

    A token with m ≤ threshold always stays, and leaves room for larger ones. Only those are selected among.
    """
    keeps = []
    places = []
    moments = []
    ranks = []
    small = 0.0
    room = 0.0
    for rows, batch in chunks:
        squares, eligible = _moments(batch, variant)
        flat = squares.numpy().reshape(-1)
        places.append(large := np.flatnonzero(flat > threshold))
        moments.append(flat[large])
        ranks.append((np.asarray(rows), squares.shape[1]))
        keeps.append(np.ones(squares.shape, bool))
        flat[large] = 0
        small += (count := float(eligible.sum(-1).double().sum()) - len(large))
        room += threshold * count - flat.sum(dtype=np.float64)

    candidates = np.concatenate(moments)
    count = _partition(candidates, threshold, room, at_least=int(variant == "mismatch" and not small))
    if count < len(candidates):
        cut = candidates[count]
        # Of those at the cut, each row may keep what the rows before it have left.
        tied_rows = [rows[at[m == cut] // width] for at, m, (rows, width) in zip(places, moments, ranks, strict=True)]
        ties = np.bincount(np.concatenate(tied_rows))
        left = count - np.count_nonzero(candidates < cut) - (ties.cumsum() - ties)
        for keep, at, m, rows in zip(keeps, places, moments, tied_rows, strict=True):
            starts = np.flatnonzero(np.diff(rows, prepend=-1))
            earlier = np.arange(len(rows)) - np.repeat(starts, np.diff(starts, append=len(rows)))
            keep.reshape(-1)[np.concatenate([at[m > cut], at[m == cut][earlier >= left[rows]]])] = False
    return list(map(torch.from_numpy, keeps))


def _moments(batch: Batch, variant: str) -> tuple[Tensor, Tensor]:
    """Returns m, which is 0 where a token is not eligible, and a mask that is 1.0 where it is."""
    if variant == "mismatch":
        return batch.log_ratio.square().contiguous(), batch.float_mask
    log_ratio = batch.ppo_log_ratio + batch.log_ratio
    eligible = (log_ratio.sign() * batch.advantages > 0).to(log_ratio.dtype)
    return log_ratio.mul_(eligible).square_().contiguous(), eligible


def _partition(moments: NDArray[np.floating], threshold: float, room: float, at_least: int) -> int:
    """Returns how many of `moments`, smallest first, have an excess over `threshold` that fits in `room`.

    They are moved to the front, and the smallest of the rest behind them.
    """
    low = 0
    high = len(moments)
    while low < high:
        middle = (low + high) // 2
        moments[low:high].partition(middle - low)
        excess = moments[low : middle + 1].sum(dtype=np.float64) - threshold * (middle + 1 - low)
        if excess <= room or middle < at_least:
            low = middle + 1
            room = room - excess
        else:
            high = middle
    return low
