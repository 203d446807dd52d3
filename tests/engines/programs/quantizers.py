"""Saves what the real quantisers make of some weights, beside the trainer's. The arguments name the comparisons."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.engines import families
from tim_adapters.verl.engines import schemes
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.guard.weights.fingerprints import of_engine
from tim_plugin.hf.quantization import FORMATS, Scheme

EXPERTS = torch.randn(3, 96, 256, generator=torch.Generator().manual_seed(0))
EXPERTS[0, 0] = 0


def launch(**rollout):
    settings = {"dtype": "bfloat16", "tensor_model_parallel_size": 1, **rollout}
    return SimpleNamespace(get=lambda key: settings.get(key.removeprefix("rollout.")))


def restored(codes, scales, rows, columns):
    spread = scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return (codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]).bfloat16()


def synced_fp8(engine, quantise, names):
    """Each matrix of each family: what veRL's sync gives this engine, and what the trainer computes with."""
    scheme, found = getattr(schemes, f"of_{engine}")(launch(quantization="fp8")), {}
    for family in names:
        weights = families.write(family, Path(family))
        sent = dict(quantise(families.declare_fp8(Path(family)), weights))
        for name, values in ((name, values) for name, values in weights.items() if values.dim() > 1):
            scales = sent.get(f"{name}_scale_inv")
            theirs = sent[name].bfloat16() if scales is None else restored(sent[name], scales, 128, 128)
            found[f"{family} {name}"] = theirs, (scheme.round(values) if scheme.covers(name) else values).bfloat16()
    return found


def vllm_fp8():
    from verl.utils.vllm.vllm_quant_utils import quant_weights

    from tests.engines.programs.vllm_ranks import Rank

    def quantise(folder, weights):
        """veRL asks vLLM's own layers which of them are FP8."""
        rank = Rank(folder, 0, 1)
        return quant_weights(weights.items(), rank.model, rank.config.quant_config)

    return synced_fp8("vllm", quantise, ("Llama", "Qwen3-MoE", "DeepSeek-V3", "GLM-4 MoE"))


def sglang_fp8():
    import asyncio

    from verl.utils.sglang.sglang_fp8_utils import SGLangFP8QuantizerHelper, build_sglang_fp8_quant_config

    async def quantise(weights):
        helper = SGLangFP8QuantizerHelper(build_sglang_fp8_quant_config())
        return [pair async for pair in helper.quant_weights_by_name(weights.items())]

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", Path("store").absolute().as_uri(), rank=0, world_size=1)
    return synced_fp8("sglang", lambda _, weights: asyncio.run(quantise(weights)), ("Llama", "Qwen3-MoE"))


def vllm_activations():
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

    layer = SimpleNamespace(group_size=128, use_ue8m0=False, column_major_scales=False)
    values = EXPERTS[..., :200].bfloat16()
    theirs = restored(*QuantFP8._quantize_group_native(layer, values), 1, 128)
    return {"activations": (theirs, Scheme(FORMATS["fp8_block"]).round_input(values))}


def vllm_int8():
    from vllm.model_executor.layers.quantization.online.int8 import Int8OnlineMoEMethod

    layer = torch.nn.Module()
    layer.num_experts = layer.local_num_experts = len(EXPERTS)
    layer.w13_weight, layer.w2_weight = (torch.nn.Parameter(EXPERTS.bfloat16(), False) for _ in range(2))
    Int8OnlineMoEMethod._quantize_weights(SimpleNamespace(moe=SimpleNamespace(tp_size=1)), layer)
    theirs = restored(layer.w13_weight, layer.w13_scale[..., None], 1, EXPERTS.shape[-1])
    return {"experts": (theirs, Scheme(FORMATS["int8_channel"]).round(EXPERTS, parts=2).bfloat16())}


def vllm_int4():
    from vllm.model_executor.layers.quantization.online.int4 import quantize_int4_per_group_sym

    packed, scales = quantize_int4_per_group_sym(EXPERTS.bfloat16(), 32)
    codes = (packed[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2) - 8
    return {"experts": (restored(codes, scales, 1, 32), Scheme(FORMATS["int4_group"]).round(EXPERTS, 2).bfloat16())}


def torchao_weights():
    """Each scheme, and the experts as one fused projection that vLLM has quantised with it."""
    from torchao.core.config import config_to_dict
    from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup
    from vllm.model_executor.layers.quantization.torchao import TorchAOConfig, torchao_quantize_param_data

    for config in (Int8WeightOnlyConfig(), IntxWeightOnlyConfig(torch.int4, PerGroup(64))):
        Path("torchao.json").write_text(json.dumps(config_to_dict(config)))
        scheme = schemes.of_vllm(launch(quantization="torchao", quantization_config_file="torchao.json"))
        fused = torch.nn.Parameter(EXPERTS.flatten(0, 1).bfloat16(), False)
        theirs = torchao_quantize_param_data(fused, TorchAOConfig.from_config_file("torchao.json").torchao_config)
        assert not theirs.dequantize().equal(fused)
        yield scheme, theirs


def vllm_torchao():
    """vLLM quantises a fused projection whole, and the trainer each part."""
    found = {}
    for scheme, theirs in torchao_weights():
        found[scheme.format.description] = theirs.dequantize(), torch.cat([*map(scheme.round, EXPERTS)]).bfloat16()
    return found


def checked(sent, scheme, model):
    """For each of an engine's tensors, whether the sync check leaves it unproved."""
    held = of_engine(model)
    result = SyncCheck(quantized=True)(fingerprint(sent, quantization=scheme), held)
    doubted = {tensor.name for tensor in (*result.faults, *result.unchecked)}
    return {name: (torch.tensor(name in doubted), False) for name in held.entries}


def checked_fp8():
    """Through veRL's quantiser and vLLM's loader."""
    from verl.utils.vllm.vllm_quant_utils import quant_weights

    from tests.engines.programs.vllm_ranks import Rank

    weights = families.write("Qwen3-MoE", Path("checked"))
    rank = Rank(families.declare_fp8(Path("checked")), 0, 1)
    rank.load(list(quant_weights(weights.items(), rank.model, rank.config.quant_config)))
    return checked(weights, schemes.of_vllm(launch(quantization="fp8")), rank.model)


def checked_torchao():
    found = {}
    sent = {f"{part}_proj.weight": values for part, values in zip("qkv", EXPERTS, strict=True)}
    for scheme, fused in torchao_weights():
        model = torch.nn.ModuleDict({"qkv_proj": torch.nn.Module()})
        model.qkv_proj.weight = fused
        found[scheme.format.description] = checked(sent, scheme, model)["qkv_proj.weight"]
    return found


def differing(pairs):
    return {name: int((theirs != ours).sum()) for name, (theirs, ours) in pairs.items()}


Path("output.json").write_text(json.dumps({name: differing(globals()[name]()) for name in sys.argv[1:]}))
