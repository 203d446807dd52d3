"""Plain torch for the Transformer Engine layers that the bridge asks for, under the same parameter names.

Megatron's local layers will not do: they refuse packed sequences, and the bridge does not know their names.
"""

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention


def install(layer_specs):
    layer_specs.TESpecProvider, layer_specs.TENorm, layer_specs.HAVE_TE = Backend, Norm, True


class Norm(nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel


class NormLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = Norm(config, input_size, config.layernorm_epsilon).weight

    def forward(self, x):
        return super().forward(rms_norm(x, x.shape[-1:], self.layer_norm_weight, self.config.layernorm_epsilon))


class PackedAttention(nn.Module):
    def __init__(self, config, softmax_scale=None, **_):
        super().__init__()
        if config.context_parallel_size > 1 or config.window_size or config.attention_dropout:
            raise NotImplementedError("this shim has no context parallelism, window or dropout")
        self.scale = softmax_scale

    def forward(self, query, key, value, _mask, packed_seq_params, **_):
        """Each input is [tokens, heads, head size]."""
        lengths = packed_seq_params.cu_seqlens_q_padded.diff().tolist()
        sequences = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True)
        outputs = [
            scaled_dot_product_attention(*x, is_causal=True, scale=self.scale, enable_gqa=True) for x in sequences
        ]
        return torch.cat(outputs, 1).transpose(0, 1).flatten(1)


class GroupedLinear(nn.Module):
    def __init__(self, experts, input_size, output_size, *, config, bias, **_):
        super().__init__()
        if bias or config.expert_tensor_parallel_size > 1:
            raise NotImplementedError("this shim has whole experts only, with no bias")
        for expert in range(experts):
            weight = nn.Parameter(torch.zeros(output_size, input_size, dtype=config.params_dtype))
            weight.allreduce = config.expert_model_parallel_size == 1
            self.register_parameter(f"weight{expert}", weight)

    def forward(self, x, tokens_per_expert):
        return torch.cat(list(map(linear, x.split(tokens_per_expert), self.parameters()))), None


class Backend(LocalSpecProvider):
    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormLinear

    def layer_norm(self, **_):
        return Norm

    def core_attention(self):
        return PackedAttention

    def grouped_mlp_modules(self, *_, **__):
        return TEGroupedMLP, MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
