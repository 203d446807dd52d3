"""transformers' Gated DeltaNet layers (Qwen3.5, Qwen3-Next), on the batch-invariant recurrence."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.exact import kernels
from tim_plugin.exact.recurrence import Heads, Segments, States, convolve, delta_rule
from tim_plugin.exact.spans import ATTENTION, sequence_starts

_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_LAYERS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
# The methods of transformers' cache that would have to rearrange our states too.
_REARRANGING = ("reorder_cache", "crop", "batch_repeat_interleave", "batch_select_indices", "reset")
StatesOf = Callable[[Any], States]
_engine: ContextVar[StatesOf | None] = ContextVar("tim_states", default=None)


def is_delta_net(module: nn.Module) -> bool:
    return type(module).__name__ in _LAYERS


def delta_nets(model: nn.Module) -> list[Any]:
    return list(filter(is_delta_net, model.modules()))


def is_hybrid(config: Any) -> bool:
    """Returns whether a model of this config has these layers."""
    text = config.get_text_config()
    return text.model_type in _FAMILIES and "linear_attention" in text.layer_types


def heads_of(layer: Any) -> Heads:
    return Heads(layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)


def state_shapes(layer: Any) -> tuple[tuple[int, ...], ...]:
    return heads_of(layer).state_shapes(layer.conv_kernel_size)


@contextmanager
def engine_states(states_of: StatesOf) -> Iterator[None]:
    """Inside, a model takes a step's tokens as one row, and each layer gets its states from `states_of(layer)`."""
    token = _engine.set(states_of)
    try:
        yield
    finally:
        _engine.reset(token)


@dataclass
class _Layout:
    """Says where the sequences are. It reaches a layer in place of its mask, so a checkpoint's recompute has it too."""

    states_of: StatesOf
    real: Tensor | None = None  # the rows that are not padding, if there is a mask


def adapted_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., object]]:
    """Returns a forward that passes the sequences on to the recurrence, for a hybrid's decoder and each of its
    layers.
    """
    forwards: dict[nn.Module, Callable[..., object]] = {}
    for decoder in model.modules():
        if "layers" not in decoder._modules or not delta_nets(decoder):
            continue
        if hasattr(decoder, "_update_linear_attn_mask"):  # it waits for the device, and nothing reads its result
            vars(decoder)["_update_linear_attn_mask"] = _no_mask
        forwards[decoder] = functools.partial(_decoder_forward, decoder, decoder.forward)
        for layer in decoder.modules():
            if "input_layernorm" in layer._modules:
                forwards[layer] = functools.partial(_layer_forward, "linear_attn" in layer._modules, layer.forward)
    return forwards


def _no_mask(*_: object, **__: object) -> None:
    return None


def _decoder_forward(decoder: Any, forward: Callable[..., object], /, *args: object, **kwargs: Any) -> object:
    kwargs |= zip(inspect.signature(forward).parameters, args, strict=False) if args else {}
    if states_of := _engine.get():
        if not hasattr(decoder, "_update_linear_attn_mask"):  # newer transformers waits unless it is given its masks
            kwargs["attention_mask"] = dict.fromkeys(decoder.config.layer_types)
        return forward(**kwargs, tim_layout=_Layout(states_of))
    if decoder.config._attn_implementation != ATTENTION:
        raise TimError(f"this engine keeps no recurrent state, which an exact {decoder.config.model_type} needs")
    if kwargs.get("inputs_embeds") is None:
        tokens = kwargs["input_ids"]
    else:
        tokens = kwargs["inputs_embeds"]
    mask = kwargs.get("attention_mask")
    positions = kwargs.get("position_ids")
    batch, length = tokens.shape[:2]
    real = None
    offsets = torch.arange(batch + 1, device=tokens.device) * length
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            raise TimError("exact recurrent layers take a [batch, tokens] attention_mask or packed position_ids")
        real = mask[:, -length:].flatten().nonzero()[:, 0].to(tokens.device)
        offsets = torch.searchsorted(real, offsets)
    elif positions is not None:
        starts = sequence_starts(positions).expand(batch, -1).flatten().nonzero()[:, 0]
        offsets = torch.cat([starts, offsets[-1:]])
    states = States(Segments.whole(offsets))
    return forward(**kwargs, tim_layout=_Layout(lambda _: states, real))


def _layer_forward(recurrent: bool, forward: Callable[..., object], /, *args: object, **kwargs: Any) -> object:
    layout = kwargs.pop("tim_layout", None)
    if recurrent:
        kwargs["attention_mask"] = layout
    return forward(*args, **kwargs)


def gated_delta_net(layer: Any, hidden_states: Tensor, attention_mask: object = None, **keywords: Any) -> Tensor:
    layout = attention_mask
    if not isinstance(layout, _Layout):
        raise TimError(
            "an exact Gated DeltaNet layer runs only inside its model, which passes it the sequence boundaries"
        )
    states = layout.states_of(layer)
    cache = keywords.get("cache_params", keywords.get("cache"))
    if cache is not None:
        states = _cached(cache, layer, states.segments, hidden_states.shape[1])
    heads = heads_of(layer)
    qkv, z, a, b = (projection.flatten(0, 1) for projection in _project(layer, hidden_states))
    if layout.real is not None:
        qkv, a, b = (rows.index_select(0, layout.real) for rows in (qkv, a, b))
    qkv = convolve(qkv, layer.conv1d.weight[:, 0], states)
    out = delta_rule(heads, states, qkv, a, b, layer.A_log, layer.dt_bias)
    if layout.real is not None:
        out = out.new_zeros((len(z), *out.shape[1:])).index_copy(0, layout.real, out)
    # Not through `layer.norm`, which is flash-linear-attention's autotuned kernel where that is installed.
    out = kernels.norm(out, layer.norm.weight, None, layer.layer_norm_epsilon, centred=False)
    gated = out.flatten(1) * kernels.pointwise(z, "silu")
    return layer.out_proj(gated.unflatten(0, hidden_states.shape[:2]))


def _project(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Returns the queries, keys and values together, the output's gate, and the inputs of the decay and of β."""
    if hasattr(layer, "in_proj_qkv"):
        return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_a(x), layer.in_proj_b(x)
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], -1), z.flatten(2), a, b


def _cached(cache: Any, layer: Any, segments: Segments, tokens: int) -> States:
    """This serves `model.generate`.

    transformers would round the states to the model's type, so ours lie beside its own.
    """
    rows = torch.arange(len(segments.starts), device=segments.starts.device)
    kept = vars(cache).setdefault("tim_states", {})
    if layer.layer_idx not in kept:
        kept[layer.layer_idx] = [
            rows.new_zeros((len(rows), *shape), dtype=torch.float32) for shape in state_shapes(layer)
        ]
        vars(cache).update({name: functools.partial(_refuse, name) for name in _REARRANGING})
    elif len(kept[layer.layer_idx][0]) == len(rows):
        segments = segments._replace(sources=rows)
    else:
        raise TimError(f"the cache holds {len(kept[layer.layer_idx][0])} sequences, but the batch has {len(rows)}")
    own = cache.layers[layer.layer_idx]
    if hasattr(own, "cumulative_length_linear"):  # newer transformers takes its positions from this count
        own.cumulative_length_linear += tokens
    return States(segments._replace(targets=rows), *kept[layer.layer_idx])


def _refuse(name: str, /, *_: object, **__: object) -> NoReturn:
    raise TimError(f"exact recurrent layers do not support the cache's {name}, as in beam search or assisted decoding")
