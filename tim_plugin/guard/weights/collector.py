"""Reads tensors as they come, and makes the entries of a fingerprint from their sums."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.guard.weights import fused_sums
from tim_plugin.guard.weights.device_sums import DeviceSums
from tim_plugin.guard.weights.entries import EXPERT_GROUPS, Entry, Mark, Role, dtype_name
from tim_plugin.guard.weights.modules import ModelTensor, Traits
from tim_plugin.guard.weights.names import ROTARY, is_scale
from tim_plugin.guard.weights.read_ahead import Place, ReadAhead
from tim_plugin.guard.weights.sums import BLOCKS, SAMPLES, ChecksumLayout, Sums

# Engines keep only vectors, routers and other such narrow matrices in a wider dtype than the rest.
_NARROW = 512
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)(\..+)")
_MOE = re.compile(r"(?<!shared_)experts\.|moe\.")
_GATE_AND_UP = re.compile(r"w13|gate_up|input_linear")
# vLLM raises a smaller block scale to this for FlashInfer's kernels, so both sides are read as if it had.
_LEAST_SCALE = 1e-10
_NO_TRAITS = Traits()

Words = NDArray[np.uint32]
_Devices = dict[torch.device, dict[tuple[ChecksumLayout, type], DeviceSums]]


class _Plan(NamedTuple):
    """What follows from a tensor's name, shape and dtype."""

    layout: ChecksumLayout
    matrices: int
    shape: tuple[int, int]
    is_packed: bool
    is_scale: bool
    # Of a single expert: the name of its layer's stack, and its id.
    expert: tuple[str, int] | None


class _Taken(NamedTuple):
    plan: _Plan
    traits: Traits
    place: Place
    same_as: str | None = None


class Collector:
    """Takes tensors one at a time, and keeps none of them.

    If it `spares` work, a float32 tensor is summed as it is only where an engine may keep it so, and with no `dtypes`,
    which is the engine's side, no values of experts are sampled.
    """

    def __init__(self, dtypes: Sequence[torch.dtype], spares: bool = False) -> None:
        self._dtypes = tuple(dtypes)
        self._spares = spares
        self._taken: dict[str, _Taken] = {}
        self._devices: _Devices = defaultdict(dict)
        self._maps: dict[int, Tensor] = {}
        self._ahead = ReadAhead(functools.partial(_add_stack, self._devices))

    def add_model(self, tensors: Iterable[ModelTensor]) -> None:
        """A tensor that has several names is read once."""
        first: dict[int, ModelTensor] = {}
        aliases = []
        for tensor in tensors:
            origin = first.setdefault(id(tensor.values), tensor)
            if origin is tensor:
                self.add(*tensor)
            else:
                aliases.append((tensor.name, origin.name))
        for name, origin_name in aliases:
            taken = self._taken[origin_name]
            self._taken[name] = taken._replace(plan=taken.plan._replace(expert=_expert(name)), same_as=origin_name)

    def add(self, name: str, values: Tensor, traits: Traits | None = None) -> None:
        if values.is_meta:
            raise TimError(f"{name} is on the meta device, and has no values to fingerprint")
        if traits is None and ROTARY.search(name):  # only its module could say whether it should stand still
            return
        traits = traits or _NO_TRAITS
        values = _plain_values(values, traits.role)
        plan = _plan(name, values.shape, values.dtype, traits.segments, self._dtypes, self._spares)
        if plan.expert and not plan.is_scale:
            place = self._ahead.place_of(values, plan.layout)
        else:
            place = None
        self._taken[name] = _Taken(plan, traits, place or self._read_alone(values.detach(), plan))
        if plan.is_packed and isinstance(traits.experts, Tensor):
            self._maps[id(traits.experts)] = traits.experts

    def _read_alone(self, values: Tensor, plan: _Plan) -> Place:
        if plan.is_scale and values.dtype == torch.float32:
            values = torch.where(values > 0, values.clamp(min=_LEAST_SCALE), values)
        if not values.numel():
            values = values.new_zeros(1)
        layout = plan.layout
        return _add_stack(self._devices, values.reshape(plan.matrices, layout.height, layout.width), layout)

    def transfer(self) -> dict[int, Tensor]:
        """Returns the words of each layout and each map of experts, by their owner's id, with one transfer from each
        device.
        """
        by_device: dict[torch.device, dict[int, list[Tensor]]] = defaultdict(dict)
        for device, by_layout in self._devices.items():
            by_device[device] = {id(sums): sums.words() for sums in by_layout.values()}
        for key, places in self._maps.items():
            by_device[places.device][key] = [places.int()]
        found: dict[int, Tensor] = {}
        for owners in by_device.values():
            flat = torch.cat([run.flatten() for runs in owners.values() for run in runs]).cpu()
            sizes = [sum(run.numel() for run in runs) for runs in owners.values()]
            found.update(zip(owners, flat.split(sizes), strict=True))
        return found

    def read(self) -> dict[str, Entry]:
        arrived = {key: words.numpy() for key, words in self.transfer().items()}
        stacks = self._stacks()
        stacked = {name for names in stacks.values() for name in names.values()}
        entries = {}
        for name, taken in self._taken.items():
            if name not in stacked:
                entries[name] = self._entry(taken, _words_of([taken], arrived), _expert_ids(taken, arrived))
        for packed, names in stacks.items():
            members = [self._taken[name] for name in names.values()]
            entries[packed] = self._entry(members[0], _words_of(members, arrived), tuple(names))
        return entries

    def _stacks(self) -> dict[str, dict[int, str]]:
        """Returns, for each layer's experts that came one by one and are alike, their names by id."""
        stacks: dict[str, dict[int, str]] = defaultdict(dict)
        for name, taken in self._taken.items():
            if expert := taken.plan.expert:
                stacks[expert[0]][expert[1]] = name
        alike = {}
        for packed, names in stacks.items():
            [(_, matrices, _), *others] = {self._taken[name].plan[:3] for name in names.values()}
            if matrices == 1 and not others:
                alike[packed] = dict(sorted(names.items()))
        return alike

    def _entry(self, taken: _Taken, words: Words, experts: tuple[int, ...] | None) -> Entry:
        plan, traits, _, same_as = taken
        layout = plan.layout
        wide = words[:, :-SAMPLES].astype(np.int64)
        sums = {}
        start = 0
        for dtype in layout.dtypes:
            fields = []
            for span in layout.spans:
                fields.append(wide[:, start : start + span])
                start += span
            sums[dtype_name(dtype)] = Sums(*fields)
        sample = words[:, -SAMPLES:].copy().view(np.float32)
        marks = traits.marks
        if plan.is_scale or traits.role != Role.PARAMETER:
            marks |= _marks_of(sample)
        is_many = len(words) > EXPERT_GROUPS
        if is_many and self._spares and not self._dtypes:
            sample = sample[:, :0]
        details = layout.segments, experts, traits.role, same_as, marks, traits.sources
        entry = Entry(plan.shape, dtype_name(layout.own), sums, sample, *details)
        return entry.with_expert_groups() if is_many and layout.blocks > 1 else entry


def _add_stack(devices: _Devices, stack: Tensor, layout: ChecksumLayout) -> Place:
    by_layout = devices[stack.device]
    key = layout, type(stack)  # no kernel can read a subclass's memory
    sums = by_layout.get(key) or by_layout.setdefault(key, fused_sums.sums_for(stack, layout))
    return sums, sums.add(stack)


def _plain_values(values: Tensor, role: Role) -> Tensor:
    if hasattr(values, "full_tensor"):
        values = values.detach().full_tensor()  # type: ignore[attr-defined]
    elif hasattr(values, "__tensor_flatten__") and type(values).__module__.startswith("torchao."):
        values = _dequantized(values.detach())
    if values.is_complex():
        values = torch.view_as_real(values)
    if role != Role.PARAMETER and values.dim() > 2 and not values.is_contiguous():
        # In the order of its memory, so that it need not be copied.
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values


def _dequantized(values: Tensor) -> Tensor:
    """The result is empty for a format that only its kernel can read."""
    try:
        return values.dequantize().to(values.dtype)
    except NotImplementedError:
        return torch.empty(0, dtype=values.dtype)


def _marks_of(sample: NDArray[np.float32]) -> Mark:
    marks = Mark.NONE
    if np.isnan(sample).all(1).any():
        marks |= Mark.NAN
    if (sample < 0).all(1).any():
        marks |= Mark.NEGATIVE
    return marks


def _words_of(members: Sequence[_Taken], arrived: dict[int, NDArray[np.int32]]) -> Words:
    """Returns the rows of tensors that have one layout, in their order."""
    runs = []
    for owner, alike in itertools.groupby(members, lambda taken: taken.place[0]):
        rows = [taken.place[1] + matrix for taken in alike for matrix in range(taken.plan.matrices)]
        runs.append(arrived[id(owner)].view(np.uint32).reshape(-1, members[0].plan.layout.words)[rows])
    return np.concatenate(runs)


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
    is_packed = bool(_MOE.search(name)) and len(size) >= (2 if name.endswith("bias") else 3) and size.numel() > 0
    matrices = size[0] if is_packed else 1
    sizes = list(size[is_packed:])
    if not (is_scale(name) and len(sizes) == 2):  # a single row of blocks is still a row
        sizes = [length for length in sizes if length != 1] or [1]
    shape = sizes[0], math.prod(sizes[1:])
    if not size.numel():  # as when an engine has moved a weight into a kernel's own memory
        shape = 0, 0
    height = shape[0] or 1
    width = shape[1] or 1
    if sum(segments) != height:
        segments = (height,)
    if len(segments) == 1 and _GATE_AND_UP.search(name) and height % 2 == 0:
        segments = (height // 2,) * 2
    is_narrow = min(shape) <= _NARROW and "experts." not in name
    roundings = _roundings(own, dtypes, keeps_own=is_narrow or is_scale(name) or not (spares and dtypes))
    layout = ChecksumLayout(height, width, own, roundings, BLOCKS if dtypes else 1, segments)
    return _Plan(layout, matrices, shape, is_packed, is_scale(name), _expert(name))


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
    """The ids are those of a packed tensor. Those beyond the ones that its module knows of count down from -1."""
    if not taken.plan.is_packed:
        return None
    ids = taken.traits.experts
    count = taken.plan.matrices
    if isinstance(ids, Tensor):
        places = arrived[id(ids)].tolist()
        ids = [expert for place, expert in sorted(zip(places, range(len(places)), strict=True)) if place >= 0]
    known = [*ids][:count]
    if known:
        return (*known, *range(-1, len(known) - count - 1, -1))
    return tuple(range(count))
