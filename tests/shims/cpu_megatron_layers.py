"""Plain torch for the Transformer Engine layers that the bridges ask for, under the same class and parameter names.

Megatron's local layers will not do: they refuse packed sequences, and the bridges do not know their names.
"""

import functools

import torch
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, gather_from_sequence_parallel_region
from megatron.core.transformer import multi_token_prediction, transformer_block
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts
from torch import nn
from torch.nn.functional import layer_norm, linear, rms_norm, scaled_dot_product_attention


def install(layer_specs):
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as hybrid_specs

    for module in (layer_specs, hybrid_specs, multi_token_prediction):
        module.TESpecProvider, module.TENorm, module.HAVE_TE = Backend, TENorm, True
    transformer_block.LayerNormImpl = TENorm
    for name, layer in globals().items():
        if name.startswith("TE"):
            setattr(transformer_engine, name, layer)


def _placed(config):
    return {"dtype": config.params_dtype, "device": torch.cuda.current_device()}


def _normalise(x, weight, bias, config):
    weight = weight + 1 if config.layernorm_zero_centered_gamma else weight
    if config.normalization == "RMSNorm":
        return rms_norm(x, weight.shape, weight, config.layernorm_epsilon)
    return layer_norm(x, weight.shape, weight, bias, config.layernorm_epsilon)


class TENorm(nn.Module):
    def __init__(self, config, hidden_size, eps=None):
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.ones(hidden_size, **_placed(config)))
        self.bias = None if config.normalization == "RMSNorm" else nn.Parameter(torch.zeros_like(self.weight))
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return _normalise(x, self.weight, self.bias, self.config)


class TELinear(nn.Module):
    """Megatron-Bridge's LoRA asks whether a layer is one."""


class TEColumnParallelLinear(ColumnParallelLinear):
    pass


class TERowParallelLinear(RowParallelLinear):
    pass


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        norm = TENorm(config, input_size)
        self.layer_norm_weight, self.layer_norm_bias = norm.weight, norm.bias

    def forward(self, x):
        return super().forward(_normalise(x, self.layer_norm_weight, self.layer_norm_bias, self.config))


class TEDotProductAttention(nn.Module):
    """In place of ring attention, each context-parallel rank attends over all ranks' positions."""

    def __init__(self, config, softmax_scale=None, **_):
        super().__init__()
        if config.window_size or config.attention_dropout:
            raise NotImplementedError("this shim has no window or dropout")
        self.scale, self.ranks = softmax_scale, config.context_parallel_size

    def forward(self, query, key, value, _mask, attn_mask_type, packed_seq_params=None, **_):
        """Each input is [tokens, heads, head size] if packed, and else [positions, rows, heads, head size]."""
        with torch.device(query.device):
            return self._attend(query, key, value, attn_mask_type, packed_seq_params)

    def _attend(self, query, key, value, attn_mask_type, packed_seq_params):
        edges = torch.tensor([0, len(query) * self.ranks])
        if packed_seq_params:
            query, key, value = query[:, None], key[:, None], value[:, None]
            padded = packed_seq_params.cu_seqlens_q_padded
            edges = (packed_seq_params.cu_seqlens_q if padded is None else padded).long()
        mine = everyone = torch.arange(len(query))
        if self.ranks > 1:
            group = parallel_state.get_context_parallel_group()
            cuts = [torch.arange(*ends).tensor_split(2 * self.ranks) for ends in edges.unfold(0, 2, 1).tolist()]
            held = [torch.cat([cut[i] for cut in cuts for i in (rank, -1 - rank)]) for rank in range(self.ranks)]
            mine, everyone = held[group.rank()], torch.cat(held)
            key, value = (gather_from_sequence_parallel_region(x.contiguous(), group=group) for x in (key, value))
        allowed = torch.bucketize(mine, edges, right=True)[:, None] == torch.bucketize(everyone, edges, right=True)
        if "causal" in attn_mask_type.name:
            allowed &= everyone <= mine[:, None]
        heads = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        output = scaled_dot_product_attention(*heads, allowed, scale=self.scale, enable_gqa=True)
        output = output.permute(2, 0, 1, 3).flatten(2)
        return output[:, 0] if packed_seq_params else output


class TEColumnParallelGroupedLinear(nn.Module):
    def __init__(self, count, input_size, output_size, *, config, bias, **_):
        super().__init__()
        if bias or config.expert_tensor_parallel_size > 1:
            raise NotImplementedError("this shim has whole experts only, with no bias")
        for expert in range(count):
            weight = nn.Parameter(torch.zeros(output_size, input_size, **_placed(config)))
            weight.allreduce = config.expert_model_parallel_size == 1
            self.register_parameter(f"weight{expert}", weight)

    def forward(self, x, tokens_per_expert):
        return torch.cat(list(map(linear, x.split(tokens_per_expert), self.parameters()))), None


class TERowParallelGroupedLinear(TEColumnParallelGroupedLinear):
    pass


class Backend(LocalSpecProvider):
    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return TELayerNormColumnParallelLinear

    def layer_norm(self, **_):
        return TENorm

    def core_attention(self):
        return TEDotProductAttention

    def grouped_mlp_modules(self, *_, **__):
        layers = {"linear_fc1": TEColumnParallelGroupedLinear, "linear_fc2": TERowParallelGroupedLinear}
        if not hasattr(experts, "GroupedMLPSubmodules"):  # Megatron-Core 0.16
            return experts.TEGroupedMLP, MLPSubmodules(**layers)
        return functools.partial(experts.TEGroupedMLP, submodules=experts.GroupedMLPSubmodules(**layers))
