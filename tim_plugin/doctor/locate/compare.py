"""Feeds a trace to the trainer's modules, and judges their outputs against what rounding does to each.

In a first pass, each tensor is compared with the engine's and then replaced by it, so every module gets equal inputs.
In a second, the replacements are shaken by as much as rounding would. That shows how much each module magnifies it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tim_plugin.data.diagnoses import Location, Phase
from tim_plugin.doctor.locate.hooks import Layout, Spot, by_token, with_rows
from tim_plugin.doctor.locate.traces import Trace

_LEAST_ROUNDING = 1e-5  # float32 kernels that add in other orders come this far apart

# A token differs beyond this many times that quantile of what shaking gives.
_ROOM = 3
_USUAL = 0.75

# A module differs if this many tokens do, and this many more for each that shaking throws as far, as by a near-tie.
_TOKENS = 8
_PER_CHANCE = 4
_TINY = 1e-20
_COLUMNS = ("positions", "error", "noise")


def rounding(dtypes: Iterable[torch.dtype]) -> float:
    """Returns the relative error of a few operations in the coarsest of these types."""
    return max([_LEAST_ROUNDING, *(torch.finfo(dtype).eps / 3 for dtype in dtypes if dtype.is_floating_point)])


@dataclass
class Errors:
    """Relative, at some positions of one spot: against the engine, and under shaking."""

    spot: Spot
    positions: Tensor
    error: Tensor
    noise: Tensor


class NoiseInjector:
    """Multiplies tensors by noise that it draws on their device. Ranks that hold the same tensor draw the same."""

    def __init__(self, size: float) -> None:
        self.size = size
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, spot: Spot, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        device = values.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        noise = torch.randn(values.shape, generator=self._generators[device], device=device)
        return noise.mul_(self.size).add_(1).mul_(values).to(values.dtype)


class ActivationPatcher:
    """A visitor for two passes over one row, with `shake` between them."""

    def __init__(self, trace: Trace, layout: Layout) -> None:
        self._trace = trace
        self._layout = layout
        self._shaker: NoiseInjector | None = None
        self._first: dict[str, tuple[Tensor, Tensor]] = {}
        self.errors: dict[str, Errors] = {}

    def shake(self, size: float) -> None:
        self._shaker = NoiseInjector(size)

    def __call__(self, spot: Spot, values: Tensor) -> Tensor | None:
        if spot.key not in self._trace.values or (place := self._layout(values)) is None:
            return None
        dim, positions = place
        given = self._trace.values[spot.key]
        found, rows = self._trace.find(positions)
        is_seen = self._trace.seen[spot.key][rows]
        found = found[is_seen]
        rows = rows[is_seen]
        flat = by_token(values, dim).clone()
        if given.shape[1] != flat.shape[1] or given.is_floating_point() != flat.is_floating_point():
            return None
        own = flat[found.to(flat.device)].cpu()
        if self._shaker is None:
            self._first[spot.key] = own, _distance(own, given[rows])
        elif spot.key in self._first:
            first, error = self._first[spot.key]
            self.errors[spot.key] = Errors(spot, positions[found], error, _distance(own, first))
        flat[found.to(flat.device)] = given[rows].to(flat)
        return with_rows(values, dim, self._shaker(spot, flat) if self._shaker else flat)


def _distance(left: Tensor, right: Tensor) -> Tensor:
    if left.is_complex():  # some models' rotary tables
        left, right = (torch.view_as_real(side).flatten(-2) for side in (left, right))
    if not left.is_floating_point():  # experts, in any order
        return (left.sort().values != right.sort().values).any(-1).float()
    same = left == right  # also where both are infinite
    left = left.float().nan_to_num(torch.nan, 0, 0)
    right = right.float().nan_to_num(torch.nan, 0, 0)
    size = torch.minimum(left.norm(dim=-1), right.norm(dim=-1))
    size = size.clamp(min=size.nanmedian() / 10 if len(size) else 0).clamp(min=_TINY)
    return ((left - right).masked_fill(same, 0).norm(dim=-1) / size).nan_to_num(1e3).clamp(max=1e3)


def judge(phases: Mapping[Phase, Sequence[Errors]], size: float) -> Location | None:
    """Each phase has the errors of any rows, in the order in which the spots run. None if there are none."""
    pooled: dict[str, dict[Phase, list[Errors]]] = {}
    for phase, errors in phases.items():
        for site_error in errors:
            if len(site_error.positions):
                pooled.setdefault(site_error.spot.key, {}).setdefault(phase, []).append(site_error)
    first = Location(None)
    tokens = 0
    layers: dict[str, float] = {}
    for by_phase in pooled.values():
        for phase, parts in by_phase.items():
            spot = parts[0].spot
            positions, error, noise = (torch.cat([getattr(part, name) for part in parts]) for name in _COLUMNS)
            limit = _ROOM * max(noise.quantile(_USUAL).item(), size)
            needed = min(_TOKENS, (len(error) + 1) // 2) + _PER_CHANCE * int((noise > limit).sum())
            ratio = error.sort(descending=True).values[min(needed, len(error)) - 1].item() / limit
            layers[spot.layer] = max(ratio, layers.get(spot.layer, 0.0))
            tokens = max(tokens, len(error))
            if ratio > 1 and first.module is None:
                is_far = error > limit
                first = Location(spot.blame, int(positions[is_far].min()), phase, error[is_far].median().item(), limit)
    return replace(first, layers=layers, tokens=tokens) if pooled else None
