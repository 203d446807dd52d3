"""The guard's check of one weight sync: a fingerprint on each side, their way to the driver, and its comparison."""

import functools
import pickle
import tracemalloc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks import meters
from benchmarks.cost.workload import WORKLOADS, Cost, Growth, Workload, gpu_seconds
from tests.fixtures import synced
from tests.fixtures.shapes import Shape
from tests.fixtures.traffic import Traffic
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.replicas import ReplicaChecks

# The host's work is measured on so many layers, and is linear in them.
_LAYERS = 12
# A link of 10 Gbit/s, the slowest that a cluster's driver has.
_WIRE_BYTES_PER_SECOND = 1.25e9
# What Triton takes to launch a kernel, beyond a torch call.
_LAUNCH_SECONDS = 20e-6
_REPEATS = 3


def costs(workload: Workload) -> list[Cost]:
    shape, ranks = workload.shape, workload.engine_ranks
    few, scale = replace(shape, layers=_LAYERS), shape.layers / _LAYERS
    on_host = f"measured on {_LAYERS} layers of narrow matrices, times {scale:.1f}"
    counted = f"scaled: counts for 1 and 2 layers on fake tensors, extended to {shape.layers}, at an H100's rates"

    found = []
    for part, is_engine in (("the trainer's fingerprint, of float32", False), ("an engine rank's fingerprint", True)):
        traffic = _extended(shape, functools.partial(_traffic, ranks=ranks if is_engine else None))
        seconds = _device_seconds(traffic) + scale * _host_seconds(few, is_engine)
        found.append(Cost(part, seconds, traffic.peak, traffic.moved, f"{counted}; plus the host's part, {on_host}"))

    sent, held = _messages(few, ranks)
    size = scale * (len(sent) + sum(map(len, held)))
    basis = f"scaled: bytes {on_host}, at 10 Gbit/s. One engine's ranks stand for all that hold the same"
    found.append(Cost("fingerprints on the wire", size / _WIRE_BYTES_PER_SECOND, size, size, basis))

    compare = _comparison(sent, held, workload.engines)
    basis = f"scaled: {workload.engines} engines of {ranks} ranks, with decoding, {on_host}"
    return [*found, Cost("the sync's comparison", scale * _seconds(compare), scale * _peak(compare), size, basis)]


def megatron_extra_seconds(workload: Workload) -> float:
    """Returns how much longer the trainer's fingerprint takes where each expert is a bfloat16 tensor of its own."""
    packed = _extended(workload.shape, functools.partial(_traffic, ranks=None))
    return _device_seconds(_extended(workload.shape, _traffic_apart)) - _device_seconds(packed)


def growth() -> list[Growth]:
    workload = WORKLOADS[0]
    shape, ranks = replace(workload.shape, layers=4), workload.engine_ranks
    layers = [_messages(each, ranks) for each in (shape, replace(shape, layers=40))]
    sums = [{"weight": torch.ones(rows, 4096, dtype=torch.bfloat16)}.items() for rows in (1 << 13, 10 << 13)]
    experts = [functools.partial(_experts, shape, count) for count in (shape.experts, 10 * shape.experts)]
    rows: dict[tuple[str, str, str], list[float]] = {
        ("a fingerprint on the CPU", "weights", "s"): [
            _seconds(functools.partial(synced.taken, each, True)) for each in sums
        ],
        ("a fingerprint on a GPU", "experts", "bytes"): [synced.traffic(each, False).moved for each in experts],
        ("fingerprints on the wire", "layers", "bytes"): [len(sent) + sum(map(len, held)) for sent, held in layers],
        ("the sync's comparison", "layers", "s"): [_seconds(_comparison(*each, 1)) for each in layers],
        ("the sync's comparison", "engines", "s"): [_seconds(_comparison(*layers[0], count)) for count in (16, 160)],
    }
    return [Growth(*names, usual, tenfold) for names, (usual, tenfold) in rows.items()]


def _experts(shape: Shape, count: int, make: Callable[..., torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    return [("mlp.experts.down_proj", make(count, shape.hidden, shape.intermediate))]


def _traffic(shape: Shape, ranks: int | None) -> Traffic:
    """Of one of an engine's `ranks`, or else of the trainer."""
    if ranks is None:
        return synced.traffic(
            lambda make: synced.one_by_one(synced.packed(shape, functools.partial(make, dtype=torch.float32))), False
        )
    held = synced.shard(synced.packed(shape, functools.partial(torch.empty, device="meta")), shape, 0, ranks)
    return synced.traffic(lambda make: [(name, make(*values.shape)) for name, values in held.items()], True)


def _traffic_apart(shape: Shape) -> Traffic:
    sent = list(synced.one_by_one(synced.packed(shape, functools.partial(torch.empty, device="meta"))))
    return synced.traffic(lambda make: [(name, make(*values.shape)) for name, values in sent], False)


def _device_seconds(traffic: Traffic) -> float:
    return gpu_seconds(traffic) + traffic.calls[synced.LAUNCH] * _LAUNCH_SECONDS


def _extended(shape: Shape, count: Callable[[Shape], Traffic]) -> Traffic:
    one, two = (count(replace(shape, layers=layers)) for layers in (1, 2))

    def extended(first: int, second: int) -> int:
        return first + (shape.layers - 1) * max(second - first, 0)

    calls = Counter({name: extended(one.calls[name], number) for name, number in two.calls.items()})
    return Traffic(extended(one.moved, two.moved), calls=calls, reads=two.reads, peak=two.peak)


def _host_seconds(shape: Shape, is_engine: bool) -> float:
    """Naming, stacking and encoding. The matrices are too small for their sums to count."""
    weights = synced.packed(shape := synced.narrowed(shape), torch.randn)
    tensors = list(synced.shard(weights, shape, 0, 1).items() if is_engine else synced.one_by_one(weights))
    return _seconds(lambda: synced.taken(tensors, is_engine).to_bytes())


def _messages(shape: Shape, ranks: int) -> tuple[bytes, list[bytes]]:
    sent, held = synced.both_sides(shape, ranks)
    return pickle.dumps(sent), [each.to_bytes() for each in held]


def _comparison(sent: bytes, held: list[bytes], engines: int) -> Callable[[], None]:
    checks = ReplicaChecks(quantized=False)

    def compare() -> None:
        ranks = [Fingerprint.from_bytes(each) for each in held]
        results = checks(pickle.loads(sent), {f"engine {index}": ranks for index in range(engines)}, None)
        if any(each.verified != 1 for each in results.values()):
            raise RuntimeError("the sync that is timed was not verified")

    return compare


def _seconds(call: Callable[[], object]) -> float:
    return meters.medians({"call": call}, _REPEATS)["call"]


def _peak(call: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
