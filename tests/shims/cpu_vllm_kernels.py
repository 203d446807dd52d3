"""Plain torch for the compiled kernels that vLLM's CPU worker calls and the CUDA wheel lacks."""

import ctypes
import importlib
import sys

import torch
from torch.nn.functional import linear, silu
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


def install(_worker):
    cpu_ops = importlib.import_module("vllm.v1.attention.backends.cpu_attn").ops
    torch.ops._C.init_cpu_memory_env = cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    torch.ops._C.compute_slot_mapping_kernel_impl = _find_slots
    cpu_ops.cpu_attn_reshape_and_cache = _store
    cpu_ops.cpu_attention_with_kv_cache = _attend
    if states := sys.modules.get("vllm.v1.worker.mamba_utils"):
        states.batch_memcpy = _copy_states
    _custom_ops.topk_softmax = _choose_experts
    # The stock CPU experts route by themselves, past the router that records routes. A GPU's default kernel does not.
    UnquantizedFusedMoEMethod.is_monolithic = False
    UnquantizedFusedMoEMethod.supports_internal_mk = True
    UnquantizedFusedMoEMethod.apply = _run_experts
    if cpu_ops is not _custom_ops:  # these versions repack experts as they load, and compile their top-k
        UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
        sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
        sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch


def _spans(query_start_loc):
    bounds = query_start_loc.tolist()
    return map(slice, bounds, bounds[1:])


def _find_slots(query_start_loc, positions, block_table, slot_mapping, block_size):
    for blocks, span in zip(block_table, _spans(query_start_loc), strict=False):
        slot_mapping[span] = blocks[positions[span] // block_size] * block_size + positions[span] % block_size


def _copy_states(sources, targets, sizes, *_, **__):
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


def _store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """The caches are [blocks, heads, block size, head size]."""
    block_size = key_cache.size(2)
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slot_mapping // block_size, :, slot_mapping % block_size] = new[: len(slot_mapping)]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    unsupported = options["softcap"] or options["sliding_window"] != -1 or not options["causal"]
    if unsupported or options["alibi_slopes"] is not None or options["s_aux"] is not None:
        raise NotImplementedError("this shim has plain causal attention only")
    block_size, group = key_cache.size(2), query.size(1) // key_cache.size(1)
    for blocks, span, length in zip(block_table, _spans(query_start_loc), seq_lens.tolist(), strict=False):
        positions = torch.arange(length)
        keys, values = (
            cache[blocks[positions // block_size], :, positions % block_size].repeat_interleave(group, 1).float()
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[span].float(), keys) * scale
        future = positions > positions[length - scores.size(1) :, None]
        output[span] = torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), values)


def _choose_experts(weights, ids, _indices, logits, renormalize=False, e_score_correction_bias=None):
    if e_score_correction_bias is not None:
        raise NotImplementedError("this shim has no router bias")
    weights[:], ids[:] = logits.softmax(-1, dtype=torch.float32).topk(ids.size(-1))
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


def _run_experts(_method, layer, x, topk_weights, topk_ids, **_):
    outputs = x.new_zeros(*topk_ids.shape, x.size(-1))
    for expert, (gate_up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        chosen = topk_ids == expert
        gate, up = linear(x[chosen.any(-1)], gate_up).chunk(2, -1)
        outputs[chosen] = linear(silu(gate) * up, down)
    return (outputs * topk_weights[..., None]).sum(1).to(x.dtype)
