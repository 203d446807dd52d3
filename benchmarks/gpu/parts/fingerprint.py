"""The checksums with which the guard compares the two sides of a weight sync."""

import numpy
import torch
from torch import Tensor, nn

from benchmarks.gpu.models import build
from benchmarks.gpu.shapes import SIZES
from benchmarks.gpu.sheet import Sheet, named
from tim_plugin.guard.checksums import Checksums, Collector, join_ranks, of_model

_DTYPE = "bfloat16"
_REPEATS = 5


def _reference(values: Tensor) -> int:
    """The definition, on the host and in whole numbers that cannot overflow."""
    counts = numpy.bincount(values.detach().cpu().view(torch.int16).numpy().view(numpy.uint16).ravel())
    return sum(count * (bits - (bits >> 15 << 16)) ** 2 for bits, count in enumerate(counts.tolist())) % 2**32


def _of(name: str, values: Tensor) -> Checksums:
    collector = Collector(_DTYPE)
    collector.add(name, values)
    return collector.read()


def _changed(model: nn.Module, before: Checksums) -> list[str]:
    return [name for name, value in of_model(model, _DTYPE).items() if value != before[name]]


@torch.no_grad()
def dense(sheet: Sheet) -> None:
    model = build(SIZES[sheet.device].dense, sheet.device)
    sums = of_model(model, _DTYPE)
    wrong = sum(sums[name][0] != _reference(weight) for name, weight in model.named_parameters())
    sheet.at_most("tensors whose checksum differs from its definition", wrong, 0)
    name, largest = max(model.named_parameters(), key=lambda pair: pair[1].numel())
    master = largest.float() * (1 + 2**-10)  # too little to round to another bf16 value
    sheet.holds("a float32 master has the checksum of its bf16 copy", _of(name, master)[name] == sums[name])
    shards = [_of(name, shard) for shard in largest.chunk(4, 1)]
    sheet.holds("the checksums of shards add up", join_ranks(shards)[name] == sums[name])
    largest.view(torch.int16)[-1, -1] ^= 1
    sheet.holds("one flipped bit changes its tensor's checksum, and no other", _changed(model, sums) == [name])
    _time(sheet, "the dense model", model)


@torch.no_grad()
def experts(sheet: Sheet) -> None:
    model = build(SIZES[sheet.device].moe, sheet.device)
    sums, prefix = of_model(model, _DTYPE), "model.layers.1.mlp.experts"
    packed = model.get_parameter(f"{prefix}.down_proj")
    wrong = sum(sums[f"{prefix}.{index}.down_proj"][0] != _reference(each) for index, each in enumerate(packed))
    sheet.at_most("experts whose checksum differs from its definition", wrong, 0)
    packed[[2, 5]] = packed[[5, 2]]
    swapped = [f"{prefix}.{index}.down_proj" for index in (2, 5)]
    sheet.holds("two experts that trade places are seen", _changed(model, sums) == swapped)
    _time(sheet, "the MoE", model)


def _time(sheet: Sheet, name: str, model: nn.Module) -> None:
    """Beside the least that a sync does: one copy of each tensor on the device."""
    arms = {"copy": lambda: [each.clone() for each in model.parameters()], "checksums": lambda: of_model(model, _DTYPE)}
    sheet.time(f"reading the weights of {name}", arms, _REPEATS)
    sheet.memory(f"reading the weights of {name}", arms)


STEPS = named(dense, experts)
