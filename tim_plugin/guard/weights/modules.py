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
    # Under expert parallelism, the ids of the experts on this rank, or a tensor with each expert's place here or -1.
    experts: Sequence[int] | Tensor = ()


def tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor, Traits]]:
    """A tensor that has several names comes under each. A buffer that is a view of a parameter is left out."""
    every = list(model.named_modules(remove_duplicate=False))
    # Read directly: for a small model, `named_parameters` on each module would be most of a fingerprint's time.
    weights = [{name: each for name, each in module._parameters.items() if each is not None} for _, module in every]
    memory = {_memory(weight) for own in weights for weight in own.values()} - {None}
    for (path, module), own in zip(every, weights, strict=True):
        prefix = f"{path}." if path else ""
        if own:
            traits = Traits(False, tuple(getattr(module, "output_partition_sizes", None) or ()), _local_experts(module))
            yield from ((prefix + name, weight, traits) for name, weight in own.items() if not weight.is_meta)
        buffers = [*module.named_buffers(recurse=False)] if module._buffers else []
        buffers += [(name, each) for name in LATENT_COPIES if isinstance(each := vars(module).get(name), Tensor)]
        if buffers and not _MOVING_ROPE.search(str(getattr(module, "rope_type", ""))):
            for name, values in buffers:
                if not (values.is_meta or _SCRATCH.search(prefix + name) or _memory(values) in memory):
                    yield prefix + name, values, Traits(is_buffer=True)


def _memory(values: Tensor) -> int | None:
    return None if hasattr(values, "full_tensor") else values.untyped_storage().data_ptr() or None


def _local_experts(module: Any) -> Sequence[int] | Tensor:
    """By vLLM's map, or SGLang's even split."""
    if isinstance(places := getattr(module, "_expert_map", None), Tensor):
        return places
    if getattr(module, "moe_ep_size", 1) > 1 and hasattr(module, "num_local_experts"):
        count = getattr(module, "_num_local_routed", module.num_local_experts)
        return range(module.moe_ep_rank * count, (module.moe_ep_rank + 1) * count)
    return ()
