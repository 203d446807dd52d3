"""Launches and bytes of exact mode's decode step on one GPU, beside those of vLLM's stock model.

Exact mode's are counted by running the served model on meta tensors, where a wait for the device would raise. Stock's
are added up from the list of vLLM 0.24's fused kernels. On both sides a kernel reads and writes each operand once.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor

from benchmarks.gpu.models import config_of
from benchmarks.gpu.shapes import Shape
from benchmarks.served import Decoder
from benchmarks.traffic import count
from tim_plugin.exact import kernels

MODELS = {
    "Qwen3-8B": Shape(151_936, 4096, 12_288, layers=36, heads=32, kv_heads=8, head_width=128),
    "Qwen3-30B-A3B": Shape(151_936, 2048, 768, layers=48, heads=32, kv_heads=4, head_width=128, experts=128, top_k=8),
}
_BYTES = 2  # bf16
_MAX_MODEL_LEN = 40_960  # the width of the block table, whatever the sequences' lengths


@dataclass
class Cost:
    launches: Counter[str] = field(default_factory=Counter)
    moved: float = 0

    def add(self, kernel: str, numbers: float, times: int = 1) -> None:
        self.launches[kernel] += times
        self.moved += numbers * _BYTES * times


def share_of_experts(shape: Shape, sequences: int) -> float:
    """The expected share that gets any token, under even routing."""
    return 1 - (1 - shape.top_k / shape.experts) ** sequences


class _Backend:
    """Takes the place of the Triton kernels, each of which is one launch."""

    DTYPES = kernels.DTYPES

    def __init__(self, shape: Shape, sequences: int, context: int) -> None:
        self.cost = Cost()
        self._shape = shape
        self._sequences = sequences
        self._context = context

    def __getattr__(self, kernel: str) -> Any:
        return lambda *operands: self.cost.add(kernel, _numbers(*operands))

    def matmul(self, x: Tensor, weight: Tensor, *others: object) -> None:
        share = share_of_experts(self._shape, self._sequences) if weight.dim() == 3 else 1
        self.cost.add("matmul", _numbers(x, *others) + share * _numbers(weight))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *others: object) -> None:
        """Each key has a row in the cache, and an int64 slot that every key head reads."""
        per_key = _numbers(k[0], v[0]) + k.shape[1] * 8 / _BYTES
        self.cost.add("attention", _numbers(q, *others) + len(q) * self._context * per_key)


def _numbers(*operands: object) -> float:
    return sum(operand.nbytes for operand in operands if isinstance(operand, Tensor)) / _BYTES


def exact(shape: Shape, sequences: int, context: int) -> Cost:
    backend = _Backend(shape, sequences, context)
    with mock.patch.object(kernels, "backend", lambda _: backend):
        decoder = Decoder.of(config_of(shape), torch.bfloat16, torch.device("meta"), sequences, _MAX_MODEL_LEN)
        backend.cost = Cost()
        ids = decoder.table[:, 0]
        traffic = count(lambda: decoder.step(ids, ids, decoder.table))
    return Cost(backend.cost.launches + traffic.calls, backend.cost.moved + traffic.moved)


def stock(shape: Shape, sequences: int, context: int) -> Cost:
    cost = Cost()
    hidden = shape.hidden
    queries = shape.heads * shape.head_width
    keys = shape.kv_heads * shape.head_width

    def layer(kernel: str, per_token: float, weights: float = 0, times: int = 1) -> None:
        cost.add(kernel, sequences * per_token + weights, times * shape.layers)

    def linear(inputs: int, outputs: int, rows: int = 1, matrices: float = 1) -> None:
        layer("matmul", rows * (inputs + outputs), matrices * inputs * outputs)

    layer("fused_add_rms_norm", 4 * hidden, times=2)
    linear(hidden, queries + 2 * keys)
    layer("q_norm", 2 * queries)
    layer("k_norm", 2 * keys)
    layer("rotary_embedding", 2 * (queries + keys))
    layer("reshape_and_cache", 4 * keys)
    layer("attention", 2 * queries + context * 2 * keys)
    linear(queries, hidden)
    rows = shape.top_k or 1
    matrices = shape.experts * share_of_experts(shape, sequences) if shape.experts else 1
    linear(hidden, 2 * shape.intermediate, rows, matrices)
    layer("silu_and_mul", rows * 3 * shape.intermediate)
    linear(shape.intermediate, hidden, rows, matrices)
    if shape.experts:
        linear(hidden, shape.experts)
        layer("topk_softmax", shape.experts)
        layer("moe_align_block_size", 4 * rows, times=2)
        layer("moe_sum", (rows + 1) * hidden)
    cost.add("embedding", sequences * 2 * hidden)
    cost.add("fused_add_rms_norm", sequences * 4 * hidden)
    cost.add("matmul", shape.vocabulary * hidden + sequences * (hidden + shape.vocabulary))
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list exact mode's launches by kernel")
    args = parser.parse_args()
    rows = []
    for name, shape in MODELS.items():
        for sequences, context in ((8, 1024), (256, 256), (256, 4096)):
            ours = exact(shape, sequences, context)
            theirs = stock(shape, sequences, context)
            launches = (ours.launches.total(), theirs.launches.total())
            rows.append([name, sequences, context, *launches, theirs.moved / 1e9, ours.moved / theirs.moved])
        if args.profile:
            print(name, dict(ours.launches.most_common()))
    headers = ["", "sequences", "context", "launches", "stock's", "stock's GB", "bytes over stock's"]
    print(tabulate(rows, headers, floatfmt=("", "", "", "", "", ".1f", ".3f")))


if __name__ == "__main__":
    main()
