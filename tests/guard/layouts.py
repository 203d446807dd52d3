"""Lays a small MoE layer out over ranks in the ways that engines do, with no code of the check's."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

HIDDEN = 8
PREFIX = "model.layers.0"


@dataclass(frozen=True)
class Layout:
    # Tensor-parallel ranks, expert-parallel groups of those, and copies of the whole.
    tensor: int = 1
    groups: int = 1
    copies: int = 1
    # Whether the copies are neighbours, and not one whole after the other.
    interleaves_copies: bool = False
    kv_heads: int = 1
    experts: int = 4
    # Each rank's rows of a projection, before padding.
    share: int = 3
    # A share is padded to a multiple of this: after the split, or as part of the whole before it.
    alignment: int = 1
    pads_first: bool = False
    sink_fill: float = -torch.inf
    sends_packed: bool = False
    is_up_first: bool = False
    turns_experts: bool = False
    # Whether its modules say which experts they hold, what they fuse, and what their kernel takes first.
    declares: bool = True

    @property
    def ranks(self):
        return self.tensor * self.groups * self.copies


@functools.lru_cache(4)
def weights(layout, version=0):
    """As the trainer holds them."""
    generator = torch.Generator().manual_seed(version)
    width = layout.share * layout.tensor
    shapes = {
        "input_layernorm.weight": (HIDDEN,),
        "self_attn.sinks": (width,),
        "self_attn.q_proj.weight": (width, HIDDEN),
        "self_attn.k_proj.weight": (2 * layout.kv_heads, HIDDEN),
        "self_attn.v_proj.weight": (2 * layout.kv_heads, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, width),
        "mlp.shared.gate_proj.weight": (width, HIDDEN),
        "mlp.shared.up_proj.weight": (width, HIDDEN),
        "mlp.shared.down_proj.weight": (HIDDEN, width),
        "mlp.dense.gate_up_proj.weight": (2 * width, HIDDEN),
        "mlp.experts.gate_up_proj": (layout.experts, 2 * width, HIDDEN),
        "mlp.experts.down_proj": (layout.experts, HIDDEN, width),
    }
    shapes = {f"{PREFIX}.{name}": shape for name, shape in shapes.items()}
    shapes["model.embed_tokens.weight"] = (width + 1, HIDDEN)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def padded(values, dim, length, fill=0.0):
    shape = list(values.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([values, values.new_full(shape, fill)], dim)


def round_up(number, multiple):
    return -(-number // multiple) * multiple


def engine_rank(layout, rank, version=0):
    if layout.interleaves_copies:
        rank //= layout.copies
    place = rank % layout.tensor
    group = rank // layout.tensor % layout.groups
    whole = {name.removeprefix(f"{PREFIX}."): values.bfloat16() for name, values in weights(layout, version).items()}
    length = round_up(layout.share, layout.alignment)

    def shard(values, dim=0, fill=0.0):
        if layout.pads_first:
            return padded(values, dim, length * layout.tensor, fill).chunk(layout.tensor, dim)[place]
        return padded(values.chunk(layout.tensor, dim)[place], dim, length, fill)

    def heads(values):
        pieces = min(layout.tensor, layout.kv_heads)
        return values.chunk(pieces)[place * pieces // layout.tensor]

    model = nn.Module()
    embedding = whole["model.embed_tokens.weight"]
    embedding = padded(embedding, 0, round_up(len(embedding), layout.alignment * layout.tensor))
    attach(model, "model.embed_tokens.weight", embedding.chunk(layout.tensor)[place])
    attach(model, f"{PREFIX}.input_layernorm.weight", whole["input_layernorm.weight"])
    attach(model, f"{PREFIX}.self_attn.sinks", shard(whole["self_attn.sinks"], fill=layout.sink_fill))
    for name in ("self_attn.o_proj.weight", "mlp.shared.down_proj.weight"):
        attach(model, f"{PREFIX}.{name}", shard(whole[name], 1))
    query, key, value = (whole[f"self_attn.{part}_proj.weight"] for part in "qkv")
    fused = {
        "self_attn.qkv_proj": [shard(query), heads(key), heads(value)],
        "mlp.shared.gate_up_proj": [shard(whole[f"mlp.shared.{part}_proj.weight"]) for part in ("gate", "up")],
        "mlp.dense.gate_up_proj": [shard(half) for half in whole["mlp.dense.gate_up_proj.weight"].chunk(2)],
    }
    for name, parts in fused.items():
        module = attach(model, f"{PREFIX}.{name}.weight", torch.cat(parts))
        if layout.declares:
            module.output_partition_sizes = [len(part) for part in parts]

    ids = torch.arange(layout.experts).chunk(layout.groups)[group]
    halves = [shard(half, 1) for half in whole["mlp.experts.gate_up_proj"][ids].chunk(2, 1)]
    experts = {
        "w13_weight": torch.cat(halves[::-1] if layout.is_up_first else halves, 1),
        "w2_weight": shard(whole["mlp.experts.down_proj"][ids], 2),
    }
    for name, values in experts.items():
        module = attach(model, f"{PREFIX}.mlp.experts.{name}", values.mT if layout.turns_experts else values)
    if layout.declares:
        module._expert_map = torch.full((layout.experts,), -1).index_put((ids,), torch.arange(len(ids)))
        module.quant_method = SimpleNamespace(load_up_proj_weight_first=layout.is_up_first)
        module.use_triton_kernels = layout.turns_experts
    return model


def attach(model, name, values):
    """Returns the module that then has the parameter."""
    *path, own = name.split(".")
    module = model
    for part in path:
        if part not in module._modules:
            module.add_module(part, nn.Module())
        module = module._modules[part]
    module.register_parameter(own, nn.Parameter(values.contiguous().clone(), requires_grad=False))
    return module
