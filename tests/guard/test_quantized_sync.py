"""The sync check on engines that quantise what they are sent."""

import pickle
from dataclasses import replace

import pytest
import torch

from tests.align.models import tiny
from tests.engines.families import in_fp8
from tests.fixtures import synced
from tests.fixtures.shapes import Shape
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.guard.weights.faults import Kind, Reason
from tim_plugin.guard.weights.fingerprints import of_engine
from tim_plugin.hf.quantization import FORMATS, Scheme, block_fp8

SHAPE = Shape(16, 256, 256, 1, 2, 2, 128, experts=2)
FP8 = Scheme(FORMATS["fp8_block"], keeps_codes=True)
O_PROJ = "model.layers.0.self_attn.o_proj.weight"
W2 = "model.layers.0.mlp.experts.w2_weight"


def weights(version=0):
    torch.manual_seed(version)
    return synced.packed(SHAPE, torch.randn)


def engine(tensors, ranks=2):
    """Codes and scales, fused and sharded as vLLM does."""
    codes = {}
    scales = {}
    for name, values in tensors.items():
        codes[name] = values
        if values.dim() > 1 and FP8.covers(name):
            quantized, its_scales = FP8.format.quantizer(values.bfloat16().flatten(0, -2), (128, 128))
            codes[name] = quantized.float().view(values.shape)
            scales[name] = its_scales.view(*values.shape[:-2], values.size(-2) // 128, -1)
    held = []
    for rank in range(ranks):
        shards = synced.shard(codes, SHAPE, rank, ranks)
        # `shard` rounds to bfloat16, so the scales pass through it as indices.
        table = torch.cat([values.flatten() for values in scales.values()])
        places = torch.arange(len(table)).split([values.numel() for values in scales.values()])
        indices = {name: run.view(scales[name].shape) for name, run in zip(scales, places, strict=True)}
        for name, ours in synced.shard(indices, SHAPE, rank, ranks).items():
            shards[name] = shards[name].to(torch.float8_e4m3fn)
            shards[f"{name}_scale_inv"] = table[ours.long()]
        held.append(shards)
    return held


def judged(tensors, held, check=None, scheme=FP8):
    sent = pickle.loads(pickle.dumps(fingerprint(synced.one_by_one(tensors), quantization=scheme)))
    return (check or SyncCheck(quantized=True))(sent, [fingerprint(rank, ()) for rank in held])


@pytest.mark.parametrize("ranks", [1, 2])
def test_codes_and_scales_are_verified_where_the_scheme_is_known(ranks):
    result = judged(weights(), engine(weights(), ranks))
    assert result.findings == []
    assert result.verified == 1
    result = judged(weights(), engine(weights(), ranks), scheme=None)
    assert result.findings == []
    assert {tensor.reason for tensor in result.unchecked} == {Reason.QUANTIZED}


@pytest.mark.parametrize("name", [O_PROJ, f"{O_PROJ}_scale_inv", W2, f"{W2}_scale_inv"])
def test_one_wrong_code_or_scale_is_found_at_the_first_sync(name):
    held = engine(weights())
    held[1][name].view(torch.uint8).view(-1)[0] ^= 1
    [fault] = judged(weights(), held).faults
    assert fault[:3] == (Kind.WRONG, name, (1,))


def test_scales_that_miss_a_sync_are_stale():
    check = SyncCheck(quantized=True)
    [old] = engine(weights(), 1)
    judged(weights(), [old], check)
    scales = {name: values for name, values in old.items() if "scale" in name}
    faults = judged(weights(1), [engine(weights(1), 1)[0] | scales], check).faults
    assert {fault.name for fault in faults} == scales.keys()
    assert {fault.kind for fault in faults} == {Kind.STALE}


@pytest.mark.parametrize("value", [0, torch.nan, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("name", [O_PROJ, W2])
def test_scales_that_no_quantiser_gives_are_found_with_no_scheme(name, value):
    held = engine(weights())
    scales = held[1][f"{name}_scale_inv"]
    (scales[1] if name == W2 else scales).fill_(value)
    result = judged(weights(), held, scheme=None)
    assert [fault[:3] for fault in result.faults] == [(Kind.INVALID_SCALE, f"{name}_scale_inv", (1,))]
    assert result.findings[0].cause == "wrong_weights"


@pytest.mark.parametrize("scheme", [FP8, None])
def test_an_expert_of_zeros_and_one_whose_tiny_scales_a_kernel_raises_are_no_fault(scheme):
    tensors = weights()
    dead, dying = tensors["model.layers.0.mlp.experts.down_proj"]
    dead.zero_()
    dying.mul_(1e-20)
    held = engine(tensors)
    for rank in held:
        rank[f"{W2}_scale_inv"].clamp_(min=1e-10)
        if not scheme:
            rank[f"{W2}_scale_inv"][0] = 0
    assert judged(tensors, held, scheme=scheme).findings == []


def requantized(codes, scales):
    """With scales that are powers of two, as for DeepGEMM on Blackwell."""
    powers = scales.log2().ceil().exp2()
    factors = (scales / powers).repeat_interleave(128, -2).repeat_interleave(128, -1)
    return (codes.float() * factors).to(codes.dtype), powers


@pytest.mark.parametrize("sends_codes", [False, True])
def test_an_engine_that_quantises_again_is_unverified(sends_codes):
    check = SyncCheck()
    for version in range(3):
        tensors = {O_PROJ: weights(version)[O_PROJ].bfloat16().float()}
        checkpoint = in_fp8(tensors)
        held = dict(zip(checkpoint, requantized(*checkpoint.values()), strict=True))
        result = judged(checkpoint if sends_codes else tensors, [held], check)
        assert result.findings == []
        assert {tensor.reason for tensor in result.unchecked} == {Reason.QUANTIZED}


def test_a_quantiser_that_fails_leaves_the_rest_of_the_check():
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    result = judged(weights(), engine(weights()), scheme=replace(FP8, format=block_fp8(out_of_memory)))
    assert result.findings == []
    assert 0 < result.verified < 0.1


@pytest.mark.parametrize("form", [dict, synced.one_by_one])
@pytest.mark.parametrize("name", FORMATS)
def test_the_built_in_engine_is_verified_in_each_format_and_a_wrong_level_is_found(name, form):
    tensors = tiny(num_experts=32).state_dict()
    model = tiny(num_experts=32).bfloat16()
    WeightLoader(model, name).load(dict(form(tensors)).items())
    sent = pickle.loads(pickle.dumps(fingerprint(form(tensors), quantization=name)))
    assert SyncCheck(quantized=True)(sent, of_engine(model)).verified == 1
    model.model.layers[1].mlp.experts.down_proj.data[5, 0, 0] += 1
    [fault] = SyncCheck(quantized=True)(sent, of_engine(model)).faults
    assert fault.kind == Kind.WRONG
    assert fault.name == "model.layers.1.mlp.experts.down_proj"
    assert fault.expert == 5
