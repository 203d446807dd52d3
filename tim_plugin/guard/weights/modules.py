"""Finds the tensors that a model computes with, and what their modules know of them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

ROTARY = re.compile(r"inv_freq|cos_sin_cache|(cos|sin)_cached|freqs_cis")
# Buffers that an engine writes as it runs.
_SCRATCH = re.compile(r"kv_cache|[kv]_cache|workspace|scratch|_buf|expert_load|_state")
# These kinds of RoPE compute their frequencies anew from the length of the input.
_MOVING_ROPE = re.compile(r"dynamic|longrope")
# SGLang's and vLLM's latent attention computes with these copies of `kv_b_proj`, which are plain attributes.
LATENT_COPIES = ("w_kc", "w_vc", "W_UK_T", "W_UV")


class Traits(NamedTuple):
    is_buffer: bool = False
    # The heights of the projections that are fused in it.
    segments: tuple[int, ...] = ()
    # Under expert parallelism, the ids of the experts on this rank.
    experts: Sequence[int] = ()


def tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor, Traits]]:
    """A tensor that has several names comes under each. A buffer that is a view of a parameter is left out."""
    memory = {_memory(weight) for weight in model.parameters()} - {None}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        traits = Traits(False, tuple(getattr(module, "output_partition_sizes", None) or ()), _local_experts(module))
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if not weight.is_meta:
                yield prefix + name, weight, traits
        copies = {name: each for name in LATENT_COPIES if isinstance(each := vars(module).get(name), Tensor)}
        moves = _MOVING_ROPE.search(str(getattr(module, "rope_type", "")))
        for name, values in (*module.named_buffers(recurse=False), *copies.items()):
            if not (moves or values.is_meta or _SCRATCH.search(prefix + name) or _memory(values) in memory):
                yield prefix + name, values, Traits(is_buffer=True)


def _memory(values: Tensor) -> int | None:
    return None if hasattr(values, "full_tensor") else values.untyped_storage().data_ptr() or None


def _local_experts(module: Any) -> Sequence[int]:
    """By vLLM's map, or SGLang's even split."""
    if isinstance(places := getattr(module, "_expert_map", None), Tensor):
        return [index for _, index in sorted((place, i) for i, place in enumerate(places.tolist()) if place >= 0)]
    if getattr(module, "moe_ep_size", 1) > 1 and hasattr(module, "num_local_experts"):
        count = getattr(module, "_num_local_routed", module.num_local_experts)
        return range(module.moe_ep_rank * count, (module.moe_ep_rank + 1) * count)
    return ()
