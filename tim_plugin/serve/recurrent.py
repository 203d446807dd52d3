"""Gated DeltaNet layers in an engine: each rank holds some key heads, their value heads, and those heads' states."""

from typing import Any

from torch import nn

from tim_plugin.errors import TimError
from tim_plugin.exact.deltanet import heads_of
from tim_plugin.exact.recurrence import Heads
from tim_plugin.hf.types import ModelConfig

# What SGLang's prefix cache needs if a step leaves only its last state. The first two are one setting's two names.
SGLANG_SETTINGS: dict[str, tuple[object, ...]] = {
    "mamba_radix_cache_strategy": ("no_buffer", "auto"),
    "mamba_scheduler_strategy": ("no_buffer", "auto"),
    "disable_overlap_schedule": (True,),
    "page_size": (1,),
}


def _share(heads: Heads, ranks: int) -> Heads:
    if heads.keys % ranks:
        raise TimError(f"{heads.keys} recurrent key heads cannot be split over {ranks} ranks. Choose another number")
    return heads._replace(keys=heads.keys // ranks, values=heads.values // ranks)


def rank_state_shapes(config: ModelConfig, ranks: int) -> tuple[tuple[int, ...], ...]:
    """Returns the shapes of a sequence's states in one layer, on one rank, for an engine that asks before it has the
    model.
    """
    text = config.get_text_config()
    widths = (text.linear_key_head_dim, text.linear_value_head_dim)
    heads = _share(Heads(text.linear_num_key_heads, text.linear_num_value_heads, *widths), ranks)
    return heads.state_shapes(text.linear_conv_kernel_dim)


def split_heads(layer: Any, ranks: int) -> dict[nn.Parameter, tuple[int, ...]]:
    """Makes `layer` one rank's. Returns the parameters whose rows are to be cut, each with the lengths of its parts.

    The queries, the keys and the values are cut one by one. A parameter that has no parts is in order of its heads.
    """
    whole = heads_of(layer)
    own = _share(whole, ranks)
    layer.num_k_heads = own.keys
    layer.num_v_heads = own.values
    keys = whole.keys * whole.key_width
    lengths = (keys, keys, whole.values * whole.value_width)
    cut: dict[nn.Parameter, tuple[int, ...]] = {layer.A_log: (), layer.dt_bias: ()}
    for name, child in layer.named_children():
        if name in ("in_proj_qkv", "conv1d"):
            cut[child.weight] = lengths
            child.output_partition_sizes = [length // ranks for length in lengths]  # for the sync check
        elif name.startswith("in_proj"):
            cut[child.weight] = ()
    return cut
