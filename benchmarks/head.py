"""The float32 head beside veRL's fused path: bytes and flops at Qwen3's shapes, and time and memory on this machine."""

import argparse
import functools

import torch
from tabulate import tabulate
from torch import Tensor

from benchmarks.hardware import describe
from benchmarks.meters import medians, peak_bytes
from tests.fixtures.head_paths import (
    PATHS,
    STOCK,
    TOKENS,
    TRITON,
    VOCABULARY,
    WORK,
    inputs,
    run,
    traffic,
)
from tim_plugin.hf.precision import is_emulated


def _counted(hidden: int) -> str:
    rows = []
    for work in WORK:
        stock = traffic(STOCK, work, hidden)
        for path in PATHS:
            found = traffic(path, work, hidden)
            moved, flops = found.moved / 1e9, found.flops.total() / 1e12
            ratios = found.moved / stock.moved, found.flops.total() / stock.flops.total()
            wide = found.flops[torch.float32] / 1e12
            rows.append([work, path, moved, ratios[0], flops, ratios[1], wide, found.peak / 1e9, found.reads])
    headers = ["", "by", "GB moved", "ratio", "Tflop", "ratio", "in float32", "peak GB", "host reads"]
    return tabulate(rows, headers, floatfmt=("", "", ".0f", ".2f", ".1f", ".2f", ".1f", ".1f"))


def _timed(tensors: list[Tensor], repeats: int) -> str:
    rows = []
    for work in WORK:
        paths = [*PATHS, TRITON] if tensors[0].is_cuda else PATHS
        arms = {path: functools.partial(run, path, work, *tensors) for path in paths}
        seconds = medians(arms, repeats)
        peaks = {path: peak_bytes(arm, tensors[0].device.type) for path, arm in arms.items()}
        for path in arms:
            time, peak = seconds[path], peaks[path]
            rows.append([work, path, time, time / seconds[STOCK], peak / 2**20, peak / peaks[STOCK]])
    headers = ["", "by", "seconds", "ratio", "peak MiB", "ratio"]
    return tabulate(rows, headers, floatfmt=("", "", ".3f", ".2f", ".0f", ".2f"))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A CPU without bf16 instructions would time torch's emulation of them, which only veRL's path uses.
    native = device == "cuda" or not is_emulated(torch.device(device), torch.bfloat16)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096 if device == "cuda" else 512, help="for the timing")
    parser.add_argument("--hidden", type=int, default=2048 if device == "cuda" else 256, help="for the timing")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16" if native else "float32")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for hidden in (2048, 4096):
        print(f"Counted: {TOKENS:,} tokens of width {hidden}, a vocabulary of {VOCABULARY:,}\n{_counted(hidden)}\n")
    tensors = inputs(args.tokens, args.hidden, VOCABULARY, device, getattr(torch, args.dtype))
    print(f"Measured: {args.tokens:,} tokens of width {args.hidden} in {args.dtype}, on {describe(device)}")
    print(_timed(tensors, args.repeats))


if __name__ == "__main__":
    main()
