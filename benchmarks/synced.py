"""The tensors of a Qwen3 MoE on the two sides of a weight sync."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from benchmarks.gpu.shapes import Shape
from benchmarks.traffic import Traffic, count
from tim_plugin.guard.weights import fused_sums
from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.fingerprints import Fingerprint

Weights = dict[str, Tensor]
LAUNCH = "amax"
_BY_COLUMN = ("o_proj", "down_proj")


def narrowed(shape: Shape) -> Shape:
    """As many tensors, each with as many blocks, and so a fingerprint of the same size. Only the matrices are small."""
    return replace(shape, vocabulary=32, hidden=16, intermediate=16, head_width=16)


def packed(shape: Shape, make: Callable[..., Tensor]) -> Weights:
    """As Transformers holds them. `make(*size)` gives each tensor."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    layer = {
        **dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (hidden,)),
        **dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (shape.head_width,)),
        "self_attn.q_proj.weight": (queries, hidden),
        **dict.fromkeys(("self_attn.k_proj.weight", "self_attn.v_proj.weight"), (keys, hidden)),
        "self_attn.o_proj.weight": (hidden, queries),
        "mlp.gate.weight": (shape.experts, hidden),
        "mlp.experts.gate_up_proj": (shape.experts, 2 * shape.intermediate, hidden),
        "mlp.experts.down_proj": (shape.experts, hidden, shape.intermediate),
    }
    sizes = {f"model.layers.{index}.{name}": size for index in range(shape.layers) for name, size in layer.items()}
    sizes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (shape.vocabulary, hidden))
    return {name: make(*size) for name, size in (sizes | {"model.norm.weight": (hidden,)}).items()}


def one_by_one(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """As veRL sends them from FSDP: each expert is a view."""
    for name, values in weights.items():
        prefix, _, kind = name.rpartition(".experts.")
        if not prefix:
            yield name, values
            continue
        parts = zip(("gate", "up"), values.chunk(2, 1), strict=True) if "up" in kind else [("down", values)]
        for part, experts in parts:
            yield from ((f"{prefix}.experts.{index}.{part}_proj.weight", each) for index, each in enumerate(experts))


def apart(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """As veRL sends them from Megatron: each expert is a tensor of its own."""
    return ((name, values.clone()) for name, values in one_by_one(weights))


def shard(weights: Weights, shape: Shape, rank: int, ranks: int) -> Weights:
    """What vLLM holds on one of its tensor-parallel ranks."""
    held: Weights = {}
    for name, values in weights.items():
        if "gate_up_proj" in name:
            values = torch.cat([half.chunk(ranks, 1)[rank] for half in values.chunk(2, 1)], 1)
        elif "k_proj" in name or "v_proj" in name:
            pieces = min(ranks, shape.kv_heads)
            values = values.chunk(pieces)[rank * pieces // ranks]
        elif values.dim() > 1 and "mlp.gate." not in name:
            values = values.chunk(ranks, -1 if any(part in name for part in _BY_COLUMN) else 0)[rank]
        for ours, theirs in (*((f".{x}_proj", ".qkv_proj") for x in "qkv"), ("gate_up_proj", "w13_weight")):
            name = name.replace(ours, theirs)
        name, values = name.replace("down_proj", "w2_weight"), values.bfloat16().contiguous()
        held[name] = torch.cat([held[name], values]) if name in held else values
    return held


def _collect(weights: Iterable[tuple[Any, ...]], is_engine: bool) -> Collector:
    """As the veRL adapters do for a bfloat16 engine."""
    collector = Collector(() if is_engine else (torch.bfloat16,), spares=True)
    for each in weights:
        collector.add(*each)
    return collector


def taken(weights: Iterable[tuple[str, Tensor]], is_engine: bool) -> Fingerprint:
    return Fingerprint(_collect(weights, is_engine).read())


def traffic(
    weights: Callable[[Callable[..., Tensor]], Iterable[tuple[Any, ...]]], is_engine: bool, fused: bool = True
) -> Traffic:
    """Of a fingerprint of `weights(make)`, on fake tensors of a GPU. They refuse to be mixed with the host's.

    Torch does not see a Triton kernel. It loads each element once, so a call of `LAUNCH` is counted in its place.
    """
    kernel = (lambda stack, *_: getattr(stack, LAUNCH)()) if fused else None
    with FakeTensorMode(), mock.patch.object(fused_sums, "find_kernel", return_value=kernel):
        tensors = list(weights(functools.partial(torch.empty, dtype=torch.bfloat16, device="cuda")))
        return count(lambda: _collect(tensors, is_engine).transfer())


def both_sides(shape: Shape, ranks: int) -> tuple[Fingerprint, list[Fingerprint]]:
    """Of a healthy sync of a float32 model with `shape`'s tensors, `narrowed`."""
    shape = replace(narrowed(shape), intermediate=max(16, 2 * ranks), vocabulary=max(32, 2 * ranks))
    weights = packed(shape, torch.randn)
    held = [taken(shard(weights, shape, rank, ranks).items(), True) for rank in range(ranks)]
    return taken(one_by_one(weights), False), held
