"""The float32 head beside veRL's fused path: bytes and flops at Qwen3's shapes, and time and memory on this machine."""

import argparse
import functools
from collections.abc import Callable
from typing import Literal

import torch
from tabulate import tabulate
from torch import Tensor
from verl.utils.experimental.torch_functional import FusedLinearForPPO

from benchmarks.hardware import describe
from benchmarks.meters import medians, peak_bytes
from benchmarks.traffic import Traffic, count
from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.hf.precision import is_emulated

Work = Literal["recompute", "update", "update with an entropy loss"]
WORK: tuple[Work, ...] = ("recompute", "update", "update with an entropy loss")
STOCK, BLOCKS, WHOLE = "veRL's fused path", "float32, in blocks", "float32, whole logits"
VOCABULARY, TOKENS = 151_936, 32_768
_TEMPERATURE = 0.7


def _whole(states: Tensor, weight: Tensor, tokens: Tensor, entropy: bool) -> tuple[Tensor, Tensor | None]:
    """Megatron's projection, and torch's softmax. Megatron's own works in place, in more passes."""
    log_probs = fp32_linear(states, weight).div_(_TEMPERATURE).log_softmax(-1)
    return log_probs.gather(1, tokens[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1) if entropy else None


_PATHS: dict[str, Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]] = {
    STOCK: lambda states, weight, tokens, _: FusedLinearForPPO()(states, weight, tokens, _TEMPERATURE),
    BLOCKS: lambda states, weight, tokens, wanted: head_log_probs(states, weight, tokens, _TEMPERATURE, entropy=wanted),
    WHOLE: _whole,
}
_TRITON = "veRL's fused path in Triton"


def _verl_triton(states: Tensor, weight: Tensor, tokens: Tensor, _: bool) -> tuple[Tensor, Tensor | None]:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(states, weight, tokens, _TEMPERATURE, "none")


def inputs(tokens: int, hidden: int, vocabulary: int, device: str, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    states, weight = (torch.randn(rows, hidden, device=device, dtype=dtype) for rows in (tokens, vocabulary))
    labels = torch.randint(vocabulary, (tokens,), device=device)
    return [states.requires_grad_(), weight.mul_(hidden**-0.5).requires_grad_(), labels]


def run(path: str, work: Work, states: Tensor, weight: Tensor, tokens: Tensor) -> None:
    """As veRL does: the recompute also logs the entropy, and an update asks for it only for a loss."""
    with torch.set_grad_enabled(work != "recompute"):
        log_probs, entropy = (_PATHS | {_TRITON: _verl_triton})[path](states, weight, tokens, work != "update")
    if work != "recompute":
        scores = [log_probs] if work == "update" or entropy is None else [log_probs, entropy]
        torch.autograd.grad(scores, (states, weight), [torch.ones_like(values) for values in scores])


@functools.cache
def traffic(path: str, work: Work, hidden: int, tokens: int = TOKENS, vocabulary: int = VOCABULARY) -> Traffic:
    """On the meta device, which takes the path of a GPU."""
    return count(functools.partial(run, path, work, *inputs(tokens, hidden, vocabulary, "meta")))


def _counted(hidden: int) -> str:
    rows = []
    for work in WORK:
        stock = traffic(STOCK, work, hidden)
        for path in _PATHS:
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
        paths = [*_PATHS, _TRITON] if tensors[0].is_cuda else _PATHS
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
