"""Makes Megatron's layers compute with their weights as a quantised engine holds them.

Megatron fuses projections and shards them, where the engine's quantiser sees each of transformers' matrices whole.
"""

import functools
import itertools
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from verl.utils.megatron_utils import unwrap_model

from tim_adapters.patch import Original, patch
from tim_plugin import TimError
from tim_plugin.align.quantized import round_fused, rounding_again, straight_through
from tim_plugin.hf.quantization import Scheme

_WEIGHT = re.compile(r"weight\d*")
_OFF = "Switch match_quantization off"
# Megatron's name for a layer: those of the matrices in it, and the dimension along which ranks share it.
_LAYERS = {
    "linear_qkv": (("q_proj", "k_proj", "v_proj"), 0),
    "linear_proj": (("o_proj",), 1),
    "linear_fc1": (("gate_proj", "up_proj"), 0),
    "linear_fc2": (("down_proj",), 1),
}
_PATHS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc2", "mlp.experts.linear_fc2")


def match_quantization(backend: Any, scheme: Scheme, undo: ExitStack) -> None:
    config = backend.tf_config
    if config.gradient_accumulation_fusion:
        raise TimError("match_quantization needs gradient_accumulation_fusion=False in override_transformer_config")
    # Of the whole model, since this pipeline stage may hold none of them.
    layers = itertools.product(range(config.num_layers), _PATHS)
    if not any(_is_covered(scheme, number, path) for number, path in layers):
        raise TimError(f"the rollout's quantisation covers no layer of this model: {scheme.format.description}")
    for chunk in unwrap_model(backend.module):
        for layer in getattr(chunk, "language_model", chunk).decoder.layers:
            for path, module in layer.named_modules():
                names = [name for name, weight in module.named_parameters(recurse=False) if _is_matrix(name, weight)]
                if names and not path.endswith("router") and _is_covered(scheme, layer.layer_number - 1, path):
                    undo.callback(_forward.uninstall, on=module)
                    _forward.install(_Layer(module, path, names, scheme, config), on=module)


def _is_matrix(name: str, weight: Tensor) -> bool:
    return bool(_WEIGHT.fullmatch(name)) and weight.dim() > 1


def _is_covered(scheme: Scheme, number: int, path: str) -> bool:
    block, _, leaf = path.rpartition(".")
    if leaf not in _LAYERS:
        raise TimError(f"match_quantization does not know how an engine quantises Megatron's {path}. {_OFF}")
    block = re.sub(r"\.experts.*", ".experts.0", block).replace("self_attention", "self_attn")
    covered = {scheme.covers(f"model.layers.{number}.{block}.{name}.weight") for name in _LAYERS[leaf][0]}
    if len(covered) > 1:
        raise TimError(f"the engine quantises only a part of what Megatron fuses into {path}. {_OFF}")
    return covered.pop()


class _Layer:
    def __init__(self, module: Any, path: str, names: list[str], scheme: Scheme, config: Any) -> None:
        self.module = module
        self.names = names
        self.scheme = scheme
        self._config = config
        self._kind = path.rpartition(".")[2]
        self._dim = _LAYERS[self._kind][1]
        self._group: ProcessGroup = parallel_state.get_tensor_model_parallel_group()
        if ".experts." in path:
            self._group = parallel_state.get_expert_tensor_parallel_group()

    def round_weight(self, shard: Tensor) -> Tensor:
        block = (self.scheme.format.rows, self.scheme.format.columns)[self._dim]
        ranks = self._group.size()
        config = self._config
        if self._kind == "linear_qkv":
            heads = config.num_attention_heads // config.num_query_groups
            pattern = [heads * config.kv_channels, config.kv_channels, config.kv_channels]
            lengths = [length * config.num_query_groups / ranks for length in pattern]
            cuts_blocks = block > 1 and (config.num_query_groups % ranks or any(length % block for length in lengths))
        else:
            pattern = [len(shard) // 2] * 2 if self._kind == "linear_fc1" else [len(shard)]
            cuts_blocks = not block or (pattern[0], shard.shape[1])[self._dim] % block
        return self._whole(functools.partial(round_fused, self.scheme, pattern), shard, self._dim, bool(cuts_blocks))

    def round_input(self, values: Tensor) -> Tensor:
        cuts_groups = self._dim == 1 and values.shape[-1] % self.scheme.format.columns != 0
        return self._whole(self.scheme.round_input, values, -1, cuts_groups)

    def _whole(self, function: Callable[[Tensor], Tensor], shard: Tensor, dim: int, gathers: bool) -> Tensor:
        """Where a rank's share ends inside a block, the ranks round the whole tensor, and each keeps its share."""
        if not gathers or self._group.size() == 1:
            return function(shard)
        shards = [torch.empty_like(shard, memory_format=torch.contiguous_format) for _ in range(self._group.size())]
        torch.distributed.all_gather(shards, shard.contiguous(), group=self._group)
        return function(torch.cat(shards, dim)).chunk(len(shards), dim)[self._group.rank()]

    def after_norm(self, values: Tensor) -> tuple[Tensor, None]:
        """Transformer Engine fuses a norm into the projection, and leaves no place to round what lies between."""
        module = self.module
        config = self._config
        functional = torch.nn.functional
        scale = module.layer_norm_weight.float() + config.layernorm_zero_centered_gamma
        if config.normalization == "RMSNorm":
            normed = functional.rms_norm(values.float(), scale.shape, scale, config.layernorm_epsilon)
        else:
            shift = module.layer_norm_bias.float()
            normed = functional.layer_norm(values.float(), scale.shape, scale, shift, config.layernorm_epsilon)
        rounded = straight_through(self.round_input, normed.to(module.weight.dtype))
        if config.sequence_parallel:
            rounded = tensor_parallel.gather_from_sequence_parallel_region(rounded, group=self._group)
        else:
            rounded = tensor_parallel.copy_to_tensor_model_parallel_region(rounded, group=self._group)
        has_bias = module.bias is not None and module.bias.numel()
        return functional.linear(rounded, module.weight, module.bias if has_bias else None), None


@patch("megatron.core.tensor_parallel:ColumnParallelLinear.forward", expects=())
def _forward(layer: _Layer, original: Original, values: Tensor, *args: Any, **kwargs: Any) -> object:
    """`match_quantization`: each projection, of this class or another, rounds its weight and any activations."""
    forward: Original = functools.partial(_rounded, layer, original, **kwargs)
    is_recompute = torch._C._current_graph_task_id() >= 0  # whose backward pass follows at once
    if is_recompute:
        return forward(values, *args)
    return rounding_again(forward, values, *args)


def _rounded(layer: _Layer, original: Original, values: Tensor, *args: object, **kwargs: object) -> object:
    # Among the parameters, so that a layer finds the rounded weights however it looks them up.
    parameters = layer.module._parameters
    saved = {name: parameters[name] for name in layer.names}
    parameters |= {name: straight_through(layer.round_weight, weight) for name, weight in saved.items()}
    try:
        if not layer.scheme.format.activations:
            return original(values, *args, **kwargs)
        if hasattr(layer.module, "layer_norm_weight"):
            return layer.after_norm(values)
        return original(straight_through(layer.round_input, values), *args, **kwargs)
    finally:
        parameters |= saved
