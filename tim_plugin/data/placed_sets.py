"""Sampling sets for a backend that pads, packs or splits a batch's tokens, without reading its layout back."""

from typing import NamedTuple

import torch
from torch import Tensor

from tim_plugin.data.sampling_sets import SamplingSets


class PlacedSets(NamedTuple):
    """`sets` are on the host, and have been checked against their tokens. The rest is on the device.

    `ids` and `sizes` are copies of theirs. `places` has the number of each position's set. It may leave sets out. Only
    padding may repeat one, since a set restricts just one position.
    """

    sets: SamplingSets
    ids: Tensor
    sizes: Tensor
    places: Tensor

    @classmethod
    def of(cls, sets: "SamplingSets | PlacedSets", tokens: Tensor, vocabulary: int) -> "PlacedSets":
        """Plain sets are one for each of `tokens`. Checking them waits for the device."""
        if isinstance(sets, PlacedSets):
            return sets
        sets.members(tokens, vocabulary)
        on_host = SamplingSets(sets.ids.cpu(), sets.sizes.cpu())
        places = torch.arange(len(tokens), device=tokens.device)
        return cls(on_host, sets.ids.to(tokens.device), sets.sizes.to(tokens.device), places)


def by_position(sets: SamplingSets | PlacedSets | None) -> SamplingSets | None:
    """Returns one set for each position, which waits for the device."""
    if isinstance(sets, PlacedSets):
        return sets.sets[sets.places.cpu()]
    return sets
