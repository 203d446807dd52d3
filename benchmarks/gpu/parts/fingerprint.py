"""The fingerprints by which the guard compares the two sides of a weight sync."""

import functools

import numpy
import torch
from torch import Tensor, nn

from benchmarks.gpu.sheet import Arms, Sheet, named
from tests.fixtures import synced
from tests.fixtures.models import build
from tests.fixtures.shapes import SIZES
from tim_plugin.guard.weights import fused_sums
from tim_plugin.guard.weights.fingerprints import Fingerprint, fingerprint, of_engine
from tim_plugin.guard.weights.sync import SyncCheck

_DTYPES = (torch.bfloat16,)
_REPEATS = 5


def _reference(values: Tensor) -> int:
    """The definition, on the host and in whole numbers that cannot overflow."""
    counts = numpy.bincount(values.detach().cpu().view(torch.int16).numpy().view(numpy.uint16).ravel())
    signed = (bits - (bits >> 15 << 16) for bits in range(len(counts)))
    return sum(count * (2 * bits * bits + bits) for bits, count in zip(signed, counts.tolist(), strict=True)) % 2**32


def _totals(sent: Fingerprint, name: str) -> list[int]:
    return sent.entries[name].sums["bfloat16"].total.tolist()


def _evidence(sent: Fingerprint, model: nn.Module) -> str:
    return " ".join(finding.evidence for finding in SyncCheck()(sent, of_engine(model)).findings)


@torch.no_grad()
def dense(sheet: Sheet) -> None:
    model = build(SIZES[sheet.device].dense, sheet.device)
    sent = fingerprint(model, _DTYPES)
    wrong = sum(_totals(sent, name) != [_reference(weight)] for name, weight in model.named_parameters())
    sheet.at_most("tensors whose checksum differs from its definition", wrong, 0)
    if sheet.device == "cuda":
        kernel = fused_sums.checked_kernel(model.device, torch.bfloat16, _DTYPES)
        sheet.holds("the Triton kernel gives torch's sums", kernel is not None)
    name, largest = max(model.named_parameters(), key=lambda pair: pair[1].numel())
    master = fingerprint({name: largest.float() * (1 + 2**-10)})  # too little to round to another bf16 value
    shards = [fingerprint({name: shard}, ()) for shard in largest.chunk(4, 1)]
    sheet.holds("bf16 shards of a float32 master are verified", SyncCheck()(master, shards).verified == 1)
    largest.view(torch.int16)[-1, -1] ^= 1
    sheet.holds("one flipped bit is found in its tensor", f"in {name} on rank 0" in _evidence(sent, model))
    _time(sheet, "the dense model", model)


@torch.no_grad()
def experts(sheet: Sheet) -> None:
    model = build(SIZES[sheet.device].moe, sheet.device)
    sent, name = fingerprint(model, _DTYPES), "model.layers.1.mlp.experts.down_proj"
    packed = model.get_parameter(name)
    wrong = sum(total != _reference(each) for total, each in zip(_totals(sent, name), packed, strict=True))
    sheet.at_most("experts whose checksum differs from its definition", wrong, 0)
    packed[[2, 5]] = packed[[5, 2]]
    swapped = "experts.2.down_proj holds what was sent for expert 5"
    sheet.holds("two experts that trade places are seen", swapped in _evidence(sent, model))
    _time(sheet, "the MoE", model)


def sent_experts(sheet: Sheet) -> None:
    """A trainer's float32 experts, one by one: FSDP sends views of packed tensors, and Megatron copies."""
    make = functools.partial(torch.randn, device=sheet.device)
    weights = {name: values for name, values in synced.packed(SIZES[sheet.device].moe, make).items() if "mlp" in name}
    views = list(synced.one_by_one(weights))
    copies = list(synced.apart(weights))
    arms: Arms = {
        "sum": lambda: [values.sum() for values in weights.values()],
        "views": lambda: synced.taken(views, is_engine=False).to_bytes(),
        "copies": lambda: synced.taken(copies, is_engine=False).to_bytes(),
    }
    sheet.holds("views of packed experts have the sums of their copies", arms["views"]() == arms["copies"]())
    sheet.time(f"reading {len(views)} tensors as a trainer sends them", arms, _REPEATS)


def _time(sheet: Sheet, name: str, model: nn.Module) -> None:
    """Beside the least that reading them takes."""
    arms = {"sum": lambda: [each.sum() for each in model.parameters()], "checksums": lambda: of_engine(model)}
    times = sheet.time(f"reading the weights of {name}", arms, _REPEATS)
    sheet.target(f"fingerprint of {name}, over a plain sum", times["checksums"] / times["sum"], most=3)
    sheet.memory(f"reading the weights of {name}", arms)


STEPS = named(dense, experts, sent_experts)
