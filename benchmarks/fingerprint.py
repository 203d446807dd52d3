"""The fingerprint beside a plain sum over the same bytes, and its size on the wire.

python -m benchmarks.fingerprint
"""

import functools
import pickle
from collections.abc import Callable, Iterable

import torch
from tabulate import tabulate

from benchmarks import hardware, meters
from benchmarks.cost.workload import WORKLOADS
from tests.fixtures import synced
from tim_plugin import fingerprint
from tim_plugin.guard.weights.fingerprints import ENGINE_DTYPES

# Far more than a processor's cache holds.
_ROWS, _WIDTH = 1 << 15, 2048
_REPEATS = 9
_CASES = {
    "bfloat16, an engine": (torch.bfloat16, ()),
    "bfloat16, default `dtypes`": (torch.bfloat16, ENGINE_DTYPES),
    "float16, an engine": (torch.float16, ()),
    "float32, an engine": (torch.float32, ()),
    "float32 for a bfloat16 engine": (torch.float32, (torch.bfloat16,)),
    "float32, default `dtypes`": (torch.float32, ENGINE_DTYPES),
}
Sender = Callable[[synced.Weights], Iterable[tuple[str, torch.Tensor]]]
_WAYS: dict[str, Sender] = {
    "packed": dict.items,
    "as FSDP sends them": synced.one_by_one,
    "as Megatron does": synced.apart,
}


def _best(arms: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The least time of each: other work on the machine only ever adds to it."""
    return {name: min(times) for name, times in meters.samples(arms, _REPEATS).items()}


def ratios() -> str:
    rows = []
    for name, (own, dtypes) in _CASES.items():
        values = torch.randn(_ROWS, _WIDTH).mul_(0.02).to(own)
        take = functools.partial(fingerprint, {"weight": values}, dtypes)
        times = _best({"sum": values.sum, "ours": take})
        rows.append([name, times["ours"] / values.nbytes * 1e9, times["ours"] / times["sum"]])
    return tabulate(rows, ["weights", "s per GB", "times a sum"], "github", floatfmt=("", ".3f", ".1f"))


def experts() -> str:
    values = torch.randn(_ROWS, _WIDTH).bfloat16()
    senders = {
        f"{count} {how}": functools.partial(_sent, count, send) for count in (4, 256) for how, send in _WAYS.items()
    }
    layers = {name: sender(lambda *size: values.view(size).clone()) for name, sender in senders.items()}
    times = _best({name: functools.partial(synced.taken, layer, False) for name, layer in layers.items()})
    rows = []
    for name, sender in senders.items():
        counted = synced.traffic(sender, is_engine=False)
        rows.append(
            [name, times[name] / times["4 packed"], counted.calls.total(), counted.moved / values.nbytes, counted.reads]
        )
    headers = ["experts, in equal bytes", "time on the CPU", "calls on a GPU", "bytes it moves for each", "transfers"]
    return tabulate(rows, headers, "github", floatfmt=("", ".2f", "", ".1f"))


def _sent(experts: int, send: Sender, make: Callable[..., torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    return list(send({"mlp.experts.down_proj": make(experts, _ROWS // experts, _WIDTH)}))


def wire() -> str:
    rows = []
    for workload in WORKLOADS:
        sent, held = synced.both_sides(workload.shape, workload.engine_ranks)
        master = synced.packed(synced.narrowed(workload.shape), torch.randn)
        sizes = [len(pickle.dumps(sent)), len(held[0].to_text()), sum(len(each.to_bytes()) for each in held)]
        sizes.append(len(pickle.dumps(fingerprint(synced.one_by_one(master)))))
        rows.append([workload.name, workload.engine_ranks, *(size / 1e6 for size in sizes)])
    headers = [
        "MB",
        "ranks",
        "from the trainer",
        "from a rank",
        "all ranks, to the driver",
        "float32, default, pickled",
    ]
    return tabulate(rows, headers, "github", floatfmt=".2f")


if __name__ == "__main__":
    print(hardware.describe(), ratios(), experts(), wire(), sep="\n\n")
