"""Normalises the float32 head's logits over sampling sets, a block of the vocabulary at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.placed_sets import PlacedSets


class KeptMembers:
    """The members of the sets, in the order of their ids, so that each block has a run of them.

    A set is a tiny part of the vocabulary, so only its members' values are read. Nothing here waits for the device:
    the host counts each block's members, and one that is not wanted stays in its place with a logit of -inf.
    `first` is the id of the head's first row on this rank.
    """

    def __init__(self, placed: PlacedSets, first: int, blocks: list[slice]) -> None:
        count = len(placed.places)
        device = placed.places.device
        # A set whose position is on another rank gets `count` plus any of this rank's positions.
        owners = torch.arange(len(placed.sizes), device=device) % count + count
        positions = torch.arange(count, device=device)
        owners.scatter_(0, placed.places, positions)
        self.whole = ((placed.sizes[placed.places] == 0) | (owners[placed.places] != positions))[:, None]
        owners = owners.repeat_interleave(placed.sizes.long(), output_size=len(placed.ids))
        keys = ((placed.ids.long() - first) * (2 * count) + owners).sort().values
        is_repeated = keys.diff(prepend=keys[:1] - 1) == 0
        self._is_unwanted = is_repeated | (keys % (2 * count) >= count)
        self._ids = keys // (2 * count)
        self._positions = keys % count
        # Those of another rank's part of the vocabulary stay -inf.
        self._values = torch.full_like(keys, -torch.inf, dtype=torch.float32)
        stops = [first, *(first + block.stop for block in blocks)]
        by_id = np.bincount(placed.sets.ids.numpy(), minlength=stops[-1])
        edges = np.pad(by_id.cumsum(), (1, 0))[stops].tolist()
        self._members = {block.start: slice(*ends) for block, ends in zip(blocks, pairwise(edges), strict=True)}

    def read(self, block: slice, values: Tensor) -> None:
        members = self._members[block.start]
        self._values[members] = values[self._positions[members], self._ids[members] - block.start]

    def totals(self, factor: Tensor) -> Tensor:
        """Returns the log of Σ exp(logit) over each set, once every block has been read."""
        logits = self._logits(factor)
        peaks = torch.full_like(factor[:, 0], torch.finfo(torch.float32).min)
        peaks.scatter_reduce_(0, self._positions, logits, "amax")
        masses = torch.zeros_like(peaks).index_add_(0, self._positions, (logits - peaks[self._positions]).exp())
        return (peaks + masses.log())[:, None]

    def gradient(self, factor: Tensor, totals: Tensor, by_total: Tensor) -> Tensor:
        """Returns, for each member, its probability within its set times its position's `by_total`."""
        return (self._logits(factor) - totals[self._positions, 0]).exp() * by_total[self._positions, 0]

    def add(self, block: slice, grad: Tensor, terms: Tensor) -> None:
        members = self._members[block.start]
        cells = self._positions[members] * grad.shape[1] + (self._ids[members] - block.start)
        grad.view(-1).index_add_(0, cells, terms[members])

    def _logits(self, factor: Tensor) -> Tensor:
        is_absent = self._is_unwanted | (self._values == -torch.inf)
        return (self._values * factor[self._positions, 0]).masked_fill_(is_absent, -torch.inf)
