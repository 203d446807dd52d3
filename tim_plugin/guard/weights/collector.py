"""Reads tensors as they come, and makes the entries of a fingerprint from their sums."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.guard.weights import fused_sums, host_sums, modules
from tim_plugin.guard.weights.device_sums import DeviceSums
from tim_plugin.guard.weights.entries import POOLS, Entry
from tim_plugin.guard.weights.modules import Traits
from tim_plugin.guard.weights.sums import BLOCKS, SAMPLES, Cut, Sums

# Engines keep only vectors, routers and other such narrow matrices in a wider dtype than the rest.
_NARROW = 512
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)(\..+)")
_MOE = re.compile(r"(?<!shared_)experts\.|moe\.")
_GATE_AND_UP = re.compile(r"w13|gate_up")
_NO_TRAITS = Traits()

Words = NDArray[np.uint32]


class _Plan(NamedTuple):
    """What follows from a tensor's name, shape and dtype."""

    cut: Cut
    count: int  # type: ignore[assignment]
    shape: tuple[int, int]
    is_packed: bool
    # Of a single expert: the name of its layer's stack, and its id.
    expert: tuple[str, int] | None


class _Taken(NamedTuple):
    plan: _Plan
    traits: Traits
    # The words, or where on a device they are.
    words: Words | tuple[DeviceSums, int]
    same_as: str | None = None


class Collector:
    """Takes tensors one at a time, and keeps none of them.

    If it `spares` work, a float32 tensor is summed as it is only where an engine may keep it so, and with no `dtypes`,
    which is the engine's side, no values of experts are sampled.
    """

    def __init__(self, dtypes: Sequence[torch.dtype], spares: bool = False) -> None:
        self._dtypes, self._spares = tuple(dtypes), spares
        self._taken: dict[str, _Taken] = {}
        self._devices: dict[torch.device, dict[tuple[Cut, type], DeviceSums]] = defaultdict(dict)
        self._maps: dict[int, Tensor] = {}

    def add_model(self, model: nn.Module) -> None:
        first: dict[int, str] = {}
        aliases = {}
        for name, values, traits in modules.tensors_of(model):
            if (origin := first.setdefault(id(values), name)) == name:
                self.add(name, values, traits)
            else:
                aliases[name] = origin
        for name, origin in aliases.items():
            taken = self._taken[origin]
            self._taken[name] = taken._replace(plan=taken.plan._replace(expert=_expert(name)), same_as=origin)

    def add(self, name: str, values: Tensor, traits: Traits | None = None) -> None:
        if values.is_meta:
            raise TimError(f"{name} is on the meta device, and has no values to fingerprint")
        if traits is None and modules.ROTARY.search(name):  # only its module could say whether it should stand still
            return
        traits, values = traits or _NO_TRAITS, values.detach()
        values = values.full_tensor() if hasattr(values, "full_tensor") else values
        values = torch.view_as_real(values) if values.is_complex() else values
        plan = _plan(name, values.shape, values.dtype, traits.segments, self._dtypes, self._spares)
        cut = plan.cut
        stack = (values if plan.shape[0] else values.new_zeros(1)).reshape(plan.count, cut.height, cut.width)
        words = host_sums.take_words(stack, cut)
        self._taken[name] = _Taken(plan, traits, self._on_device(stack, cut) if words is None else words)
        if plan.is_packed and isinstance(traits.experts, Tensor):
            self._maps[id(traits.experts)] = traits.experts

    def _on_device(self, stack: Tensor, cut: Cut) -> tuple[DeviceSums, int]:
        cuts, key = self._devices[stack.device], (cut, type(stack))  # no kernel can read a subclass's memory
        if key not in cuts:
            cuts[key] = fused_sums.sums_for(stack, cut)
        return cuts[key], cuts[key].add(stack)

    def transfer(self) -> dict[int, Tensor]:
        """With one transfer from each device: the words of each cut and each map of experts, by their owner's id."""
        by_device: dict[torch.device, dict[int, list[Tensor]]] = defaultdict(dict)
        for device, cuts in self._devices.items():
            by_device[device] = {id(each): each.words() for each in cuts.values()}
        for key, places in self._maps.items():
            by_device[places.device][key] = [places.int()]
        found: dict[int, Tensor] = {}
        for owners in by_device.values():
            flat = torch.cat([run.flatten() for runs in owners.values() for run in runs]).cpu()
            sizes = [sum(run.numel() for run in runs) for runs in owners.values()]
            found.update(zip(owners, flat.split(sizes), strict=True))
        return found

    def read(self) -> dict[str, Entry]:
        arrived = {key: each.numpy() for key, each in self.transfer().items()}

        def words_of(taken: _Taken) -> Words:
            if not isinstance(taken.words, tuple):
                return taken.words
            (owner, start), width = taken.words, taken.plan.cut.words
            return arrived[id(owner)][start * width :][: taken.plan.count * width].view(np.uint32).reshape(-1, width)

        stacks, entries = self._stacks(), {}
        stacked = {name for names in stacks.values() for name in names.values()}
        for name, taken in self._taken.items():
            if name not in stacked:
                entries[name] = self._entry(taken, words_of(taken), _expert_ids(taken, arrived))
        for packed, names in stacks.items():
            each = [self._taken[name] for name in names.values()]
            entries[packed] = self._entry(each[0], np.concatenate([*map(words_of, each)]), tuple(names))
        return entries

    def _stacks(self) -> dict[str, dict[int, str]]:
        """For each layer's experts that came one by one and are alike, their names by id."""
        stacks: dict[str, dict[int, str]] = defaultdict(dict)
        for name, taken in self._taken.items():
            if expert := taken.plan.expert:
                stacks[expert[0]][expert[1]] = name
        alike = {}
        for packed, names in stacks.items():
            [(_, count, _), *others] = {self._taken[name].plan[:3] for name in names.values()}
            if count == 1 and not others:
                alike[packed] = dict(sorted(names.items()))
        return alike

    def _entry(self, taken: _Taken, words: Words, experts: tuple[int, ...] | None) -> Entry:
        cut, wide = taken.plan.cut, words[:, :-SAMPLES].astype(np.int64)
        sums, start = {}, 0
        for dtype in cut.dtypes:
            fields = []
            for span in cut.spans:
                fields.append(wide[:, start : start + span])
                start += span
            sums[_named(dtype)] = Sums(*fields)
        is_many = len(words) > POOLS
        kept = 0 if is_many and self._spares and not self._dtypes else SAMPLES
        sample = words[:, words.shape[1] - kept :].copy().view(np.float32)
        traits = cut.segments, experts, taken.traits.is_buffer, taken.same_as
        entry = Entry(taken.plan.shape, _named(cut.own), sums, sample, *traits)
        return entry.with_pools() if is_many and cut.blocks > 1 else entry


# A trainer sends the same names at every sync: up to 140,000, with an FP8 scale for each expert.
@functools.lru_cache(1 << 18)
def _plan(
    name: str,
    size: torch.Size,
    own: torch.dtype,
    segments: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    spares: bool,
) -> _Plan:
    is_packed = bool(_MOE.search(name)) and len(size) >= (2 if name.endswith("bias") else 3)
    count = size[0] if is_packed else 1
    sizes = [each for each in size[is_packed:] if each != 1] or [1]
    shape = sizes[0], math.prod(sizes[1:])
    if not size.numel():  # as when an engine has moved a weight into a kernel's own memory
        count, shape, is_packed = 1, (0, 0), False
    height, width = shape[0] or 1, shape[1] or 1
    segments = segments if sum(segments) == height else (height,)
    if len(segments) == 1 and _GATE_AND_UP.search(name) and height % 2 == 0:
        segments = (height // 2,) * 2
    is_narrow = min(shape) <= _NARROW and "experts." not in name
    roundings = _roundings(own, dtypes, keeps_own=is_narrow or not (spares and dtypes))
    return _Plan(
        Cut(height, width, own, roundings, BLOCKS if dtypes else 1, segments), count, shape, is_packed, _expert(name)
    )


def _roundings(own: torch.dtype, dtypes: tuple[torch.dtype, ...], keeps_own: bool) -> tuple[torch.dtype, ...]:
    if not own.is_floating_point or own.itemsize == 1:
        return (own,)
    if own.itemsize > 2 and not keeps_own:
        return tuple(dict.fromkeys(dtypes))
    return tuple(dict.fromkeys([own, *([torch.float32] if own.itemsize > 4 else []), *dtypes]))


def _expert(name: str) -> tuple[str, int] | None:
    parts = _ONE_EXPERT.fullmatch(name)
    return (parts[1] + parts[3], int(parts[2])) if parts else None


def _expert_ids(taken: _Taken, arrived: dict[int, NDArray[np.int32]]) -> tuple[int, ...] | None:
    """Of a packed tensor. Those beyond the ones that its module knows of count down from -1."""
    if not taken.plan.is_packed:
        return None
    ids, count = taken.traits.experts, taken.plan.count
    if isinstance(ids, Tensor):
        places = arrived[id(ids)].tolist()
        ids = [expert for place, expert in sorted(zip(places, range(len(places)), strict=True)) if place >= 0]
    known = [*ids][:count]
    return (*known, *range(-1, len(known) - count - 1, -1)) if known else tuple(range(count))


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
