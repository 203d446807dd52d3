"""A few numbers for each tensor of a model, by which the two sides of a sync are compared."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.guard.weights import modules
from tim_plugin.guard.weights.sums import MODULUS, Sums, take_sums

ENGINE_DTYPES = (torch.bfloat16, torch.float16)
# Each rank's shard is a run of these blocks, for any tensor-parallel size that divides their number.
_BLOCKS = 16
_SAMPLES = 8
# Engines keep only vectors, routers and other such narrow matrices in a wider dtype than the rest.
_NARROW = 512
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)(\..+)")
_MOE = re.compile(r"(?<!shared_)experts\.|moe\.")
_GATE_AND_UP = re.compile(r"w13|gate_up")


@dataclass(frozen=True, eq=False)
class Entry:
    """One tensor, as a matrix. A layer's experts make one entry, whether they came packed or one by one."""

    shape: tuple[int, int]
    dtype: str
    # By dtype: the tensor's own, and each that it was rounded to.
    sums: dict[str, Sums]
    # A few values of each matrix, in bfloat16, which tell how far an update has moved it.
    sample: NDArray[np.float32]
    segments: tuple[int, ...]
    experts: tuple[int, ...] | None = None
    is_buffer: bool = False
    # The name under which the same memory came first.
    same_as: str | None = None

    @property
    def size(self) -> int:
        return len(self.sample) * math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * getattr(torch, self.dtype).itemsize

    def select(self, rows: Sequence[int]) -> "Entry":
        sums = {dtype: Sums(*(each[rows] for each in fields)) for dtype, fields in self.sums.items()}
        experts = self.experts and tuple(self.experts[row] for row in rows)
        return replace(self, sums=sums, sample=self.sample[rows], experts=experts)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """What `fingerprint` returns. It can be pickled; its fields are internal."""

    entries: dict[str, Entry] = field(repr=False)

    def to_json(self) -> str:
        return json.dumps({name: vars(entry) for name, entry in self.entries.items()}, default=np.ndarray.tolist)

    @classmethod
    def from_json(cls, text: str) -> "Fingerprint":
        def entry(fields: dict[str, Any]) -> Entry:
            sums = {dtype: Sums(*map(np.array, each)) for dtype, each in fields["sums"].items()}
            fields |= {"sums": sums, "sample": np.array(fields["sample"], np.float32)}
            fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
            return Entry(**fields)

        return cls({name: entry(fields) for name, fields in json.loads(text).items()})


def fingerprint(
    weights: nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    dtypes: Sequence[torch.dtype] = ENGINE_DTYPES,
) -> Fingerprint:
    """Reads each tensor once. `dtypes` are those that the engine may round it to; `()` will do for the engine's side.

    A DTensor is gathered, so every rank of its mesh has to make this call.
    """
    collector = Collector(dtypes)
    if isinstance(weights, nn.Module):
        collector.add_model(weights)
    else:
        for pair in weights.items() if isinstance(weights, Mapping) else weights:
            if not (isinstance(pair, tuple | list) and [*map(isinstance, pair, (str, Tensor))] == [True, True]):
                raise TimError(f"fingerprint takes a module or pairs of a name and a tensor, and got {pair!r:.80}")
            collector.add(*pair)
    return collector.read()


def of_engine(model: nn.Module, adapter: Iterable[tuple[str, Tensor]] = ()) -> Fingerprint:
    collector = Collector(())
    collector.add_model(model)
    for name, values in adapter:
        collector.add(name, values)
    return collector.read()


class Collector:
    """Takes tensors one at a time, and keeps none of them.

    If it `spares` work, a float32 tensor is summed as it is only where an engine may keep it so.
    """

    def __init__(self, dtypes: Sequence[torch.dtype], spares: bool = False) -> None:
        self._dtypes, self._spares = dtypes, spares
        self._waiting: dict[str, Any] = {}  # entries whose arrays are still tensors on the device
        self._aliases: dict[str, str] = {}

    def add_model(self, model: nn.Module) -> None:
        first: dict[int, str] = {}
        for name, values, traits in modules.tensors_of(model):
            if first.setdefault(id(values), name) == name:
                self.add(name, values, traits)
            else:
                self._aliases[name] = first[id(values)]

    @torch.no_grad()
    def add(self, name: str, values: Tensor, traits: modules.Traits | None = None) -> None:
        if values.is_meta:
            raise TimError(f"{name} is on the meta device, and has no values to fingerprint")
        if traits is None and modules.ROTARY.search(name):  # only its module could say whether it should stand still
            return
        traits = traits or modules.Traits()
        values = values.full_tensor() if hasattr(values, "full_tensor") else values.detach()
        values = torch.view_as_real(values) if values.is_complex() else values
        is_packed = bool(_MOE.search(name)) and values.dim() >= (2 if name.endswith("bias") else 3)
        count = len(values) if is_packed else 1
        sizes = [size for size in values.shape[is_packed:] if size != 1] or [1]
        shape = sizes[0], math.prod(sizes[1:])
        if not values.numel():  # as when an engine has moved a weight into a kernel's own memory
            values, count, shape, is_packed = values.new_zeros(1), 1, (0, 0), False
        stack = values.reshape(count, shape[0] or 1, -1)

        height, width = stack.shape[1:]
        segments = traits.segments if sum(traits.segments) == height else (height,)
        if len(segments) == 1 and _GATE_AND_UP.search(name) and height % 2 == 0:
            segments = (height // 2,) * 2
        dtypes = self._roundings(values.dtype, is_narrow=min(shape) <= _NARROW and "experts." not in name)
        sums = take_sums(stack, dtypes, _BLOCKS if self._dtypes else 1, segments)
        places = torch.arange(1, 2 * _SAMPLES, 2, device=stack.device)
        sample = stack[:, places * height // (2 * _SAMPLES), places * 7919 % width].bfloat16().float()
        experts = None
        if is_packed:
            known = [*traits.experts][:count]
            experts = (*known, *range(-1, len(known) - count - 1, -1)) if known else tuple(range(count))
        named = dict(zip(map(_named, dtypes), sums, strict=True))
        entry: Any = Entry
        self._waiting[name] = entry(shape, _named(values.dtype), named, sample, segments, experts, traits.is_buffer)

    def _roundings(self, own: torch.dtype, is_narrow: bool) -> list[torch.dtype]:
        if not own.is_floating_point or own.itemsize == 1:
            return [own]
        if self._spares and own.itemsize > 2 and not is_narrow:
            return list(self._dtypes)
        return list(dict.fromkeys([own, *([torch.float32] if own.itemsize > 4 else []), *self._dtypes]))

    def read(self) -> Fingerprint:
        """With one transfer from each device."""
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        for entry in self._waiting.values():
            tensors = [each for fields in entry.sums.values() for each in fields]
            by_device[entry.sample.device] += [*tensors, entry.sample.view(torch.int32)]
        arrays = {}
        for device, tensors in by_device.items():
            flat = torch.cat([each.flatten() for each in tensors]).cpu().numpy()
            parts = np.split(flat, np.cumsum([each.numel() for each in tensors]))
            arrays[device] = iter([part.reshape(each.shape) for part, each in zip(parts, tensors, strict=False)])

        entries = {}
        for name, entry in self._waiting.items():
            source = arrays[entry.sample.device]
            sums = {
                dtype: Sums(*(next(source).astype(np.int64) % MODULUS for _ in Sums._fields)) for dtype in entry.sums
            }
            entries[name] = replace(entry, sums=sums, sample=next(source).view(np.float32))
        aliases = {name: replace(entries[first], same_as=first) for name, first in self._aliases.items()}
        return Fingerprint(_with_experts_stacked(entries | aliases))


def _with_experts_stacked(entries: dict[str, Entry]) -> dict[str, Entry]:
    stacks: dict[str, dict[int, str]] = defaultdict(dict)
    for name in entries:
        if parts := _ONE_EXPERT.fullmatch(name):
            stacks[parts[1] + parts[3]][int(parts[2])] = name
    for packed, names in stacks.items():
        experts = tuple(sorted(names))
        first, *_ = each = [entries[names[index]] for index in experts]
        if all((entry.shape, entry.dtype, len(entry.sample)) == (first.shape, first.dtype, 1) for entry in each):
            sums = {
                dtype: Sums(*map(np.concatenate, zip(*(entry.sums[dtype] for entry in each), strict=True)))
                for dtype in first.sums
            }
            sample = np.concatenate([entries.pop(names[index]).sample for index in experts])
            entries[packed] = replace(first, sums=sums, sample=sample, experts=experts)
    return entries


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
