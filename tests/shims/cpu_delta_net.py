"""transformers' torch code for the compiled Gated DeltaNet kernels of vLLM's and SGLang's own models on a CPU.

Exact mode calls none of them, but SGLang imports them for any hybrid.
"""

import functools
import sys
import types
from itertools import pairwise

import torch
from torch.nn import functional


def install(module):
    if module.__name__.startswith("vllm"):
        module.ops.fused_gdn_gating_cpu = _gates
        module.ops.chunk_gated_delta_rule_cpu = _prefill
        module.ops.fused_sigmoid_gating_delta_rule_update_cpu = _decode
        return
    if module.__name__.endswith("layernorm_gated"):
        module.RMSNorm.forward = _gated_norm
        return
    if module.__name__.endswith("elementwise"):  # the gates of attention and of the shared expert
        module.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()
        module.fused_gate_sigmoid_mul_add = lambda x, gate, shared, out: out.add_(
            (x @ gate).sigmoid()[:, None] * shared
        )
        return
    if module.__name__.endswith("server_args"):  # veRL's client builds the stock model's, which then ask for CUDA
        module.ServerArgs._validate_mamba_extra_buffer = lambda *_: None
        return
    torch.ops.sgl_kernel.fused_gdn_gating_cpu = _gates
    torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = _decode
    kernels = sys.modules["sgl_kernel.mamba"] = types.ModuleType("sgl_kernel.mamba")
    kernels.chunk_gated_delta_rule_cpu = lambda q, k, v, **others: (*_prefill(q, k, v, **others), None)
    kernels.causal_conv1d_fn_cpu = _convolve
    kernels.causal_conv1d_update_cpu = _convolve_one


def _gates(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * functional.softplus(a.float() + dt_bias))[None], b.sigmoid()[None]


def _by_sequence(name, query, key, value, g, beta, initial_state, cu_seqlens, **_):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    rule = functools.partial(getattr(modeling_qwen3_5, name), output_final_state=True, use_qk_l2norm_in_kernel=True)
    query, key = (x.repeat_interleave(value.size(2) // x.size(2), 2) for x in (query, key))
    results = [
        rule(*(x[:, start:stop] for x in (query, key, value, g, beta)), initial_state=state[None])
        for (start, stop), state in zip(pairwise(cu_seqlens.tolist()), initial_state, strict=True)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(states)


_prefill = functools.partial(_by_sequence, "torch_chunk_gated_delta_rule")


def _decode(*, A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):
    rows = initial_state_indices.long()
    inputs = (q, k, v, *_gates(A_log, a, b, dt_bias), initial_state_source[rows], cu_seqlens)
    out, states = _by_sequence("torch_recurrent_gated_delta_rule", *inputs)
    initial_state_source[rows] = states.to(initial_state_source.dtype)
    return out.transpose(0, 1)


def _convolve(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    """x is [channels, tokens]."""
    outputs = []
    for part, row, resumes in zip(
        x.split(query_start_loc.diff().tolist(), 1), cache_indices, has_initial_state, strict=True
    ):
        window = torch.cat([conv_states[row] * resumes, part], 1)
        conv_states[row] = window[:, part.size(1) :]
        outputs.append(functional.silu(functional.conv1d(window, weight[:, None], bias, groups=len(weight))))
    return torch.cat(outputs, 1)


def _convolve_one(x, conv_states, weight, bias, _activation, conv_state_indices):
    places = {"cache_indices": conv_state_indices, "query_start_loc": torch.arange(len(x) + 1)}
    return _convolve(x.T, weight, bias, conv_states=conv_states, has_initial_state=[True] * len(x), **places).T


def _gated_norm(norm, x, z):
    normed = functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)
    return (normed * functional.silu(z.float())).to(x.dtype)
