"""The modules at which two models are compared."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from tim_plugin.errors import TimError
from tim_plugin.hf.structure import plain_modules
from tim_plugin.hf.vision import tower_modules

FINAL = "final"
# Starts the name of each layer of the vision tower and the projector.
TOWER = "vision "
PROJECTOR = f"{TOWER}projector"
_BLOCKS = {
    "mixer": ("self_attn", "self_attention", "attn", "attention", "linear_attn", "mamba", "mixer", "conv"),
    "mlp": ("mlp", "block_sparse_moe", "feed_forward", "moe"),
}
_FINAL_NORMS = ("norm", "final_layernorm", "ln_f", "norm_f", "final_layer_norm", "final_norm")
_LAYER = re.compile(r"(?:(.*)\.)?(?:layers|h|blocks)\.(\d+)")
_NOT_THE_POLICY = re.compile(r"vis(ual|ion)|audio|\bmtp\b|draft")


@dataclass(frozen=True)
class Site:
    """Two models' sites of one `key` are compared. A difference in the inputs is put down to the module `before`."""

    key: str
    name: str
    module: nn.Module
    layer: str
    before: str | None = None


def every_module(model: nn.Module) -> list[Site]:
    """This is for two models of one class. Single experts are left out, since each sees other tokens."""
    sites = []
    tower = tower_modules(model)
    for name, module in plain_modules(model).items():
        if ".experts." not in name:
            number = re.search(r"\.(\d+)(\.|$)", name)
            layer = f"layer {number[1]}" if number else name.rpartition(".")[2]
            if name in tower:
                block = re.search(r"\.(?:layers|blocks)\.(\d+)", name)
                layer = f"{TOWER}layer {block[1]}" if block else _tower_part(name)
            sites.append(Site(name, name, module, layer))
    return sites


def _tower_part(name: str) -> str:
    if re.search(r"merger|connector|projector", name):
        return PROJECTOR
    return TOWER + ("embeddings" if "embed" in name else "other")


def boundaries(chunks: Sequence[nn.Module]) -> list[Site]:
    """Returns what every framework has, however it fuses the rest: each layer's mixer and MLP, and the last norm.

    `chunks` are the parts of a model that one process holds.
    """
    sites = []
    for chunk in chunks:
        modules = plain_modules(chunk)
        backbone, layers = decoder_of(chunk)
        for name, index in layers.items():
            for kind, attributes in _BLOCKS.items():
                for block in [f"{name}.{attribute}" for attribute in attributes if f"{name}.{attribute}" in modules][
                    :1
                ]:
                    shown = f"{name.rpartition('.')[0]}.{index}.{block.rpartition('.')[2]}"
                    before = None if _has_fused_norm(modules[block]) else f"the norm before {shown}"
                    sites.append(Site(f"{index}.{kind}", shown, modules[block], f"layer {index}", before))
        for name in [f"{backbone}.{norm}".lstrip(".") for norm in _FINAL_NORMS]:
            if name in modules and type(modules[name]).__name__ != "PPMissingLayer":
                sites.append(Site(FINAL, name, modules[name], "last norm"))
    return sites


def decoder_of(model: nn.Module) -> tuple[str, dict[str, int]]:
    """Returns the name of the module that runs the decoder's layers, and each layer's name and number in the whole
    model.
    """
    stacks: dict[str, dict[str, int]] = {}
    for name, module in plain_modules(model).items():
        if (match := _LAYER.fullmatch(name)) and not _NOT_THE_POLICY.search(name):
            number = getattr(module, "layer_number", None)  # Megatron's, which counts from 1 over all stages
            stacks.setdefault(match[1] or "", {})[name] = int(match[2]) if number is None else number - 1
    if not stacks:
        raise TimError(f"{type(model).__name__} has no list of decoder layers")
    return min(stacks.items(), key=lambda stack: len(stack[0]))


def router_of(block: nn.Module) -> nn.Module | None:
    return next((block._modules[name] for name in ("router", "gate") if block._modules.get(name) is not None), None)


def _has_fused_norm(block: nn.Module) -> bool:
    """Transformer Engine puts the norm into a block's first projection."""
    return any(hasattr(child, "layer_norm_weight") for child in block.children())
