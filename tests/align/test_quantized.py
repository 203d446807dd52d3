"""A trainer that matches the built-in engine. tests/engines/test_quantizers.py compares with the real ones."""

import copy
import functools
import itertools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel
from verl.utils.kernel.fp8_kernel import _scaled_fp8_blockwise_pytorch

from tests.align.models import tiny, token_ids
from tim_plugin import TimError, generate, score
from tim_plugin.align.quantized import match_quantization, round_fused
from tim_plugin.align.router import use_fp32_router
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.hf.quantization import FORMATS, Scheme, built_in_scheme

FP8 = Scheme(FORMATS["fp8_block"])


def pair(family, name, dtype=torch.float32):
    """A float32 trainer, and a model in `dtype` that holds what a bf16 engine does after a sync."""
    torch.manual_seed(0)
    trainer = (
        GPT2LMHeadModel(GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=2, initializer_range=0.2))
        if family == "gpt2"
        else tiny(family)
    )
    engine = copy.deepcopy(trainer.eval()).bfloat16()
    loader = WeightLoader(engine, name)
    loader.load(trainer.state_dict().items())
    return trainer, engine.to(dtype), loader.scheme


@pytest.mark.parametrize(
    ("family", "name"), [*itertools.product(["qwen3_moe", "granitemoe", "gpt2"], FORMATS), ("gpt_oss", "int4")]
)
def test_logits_are_the_engine_s_and_gradients_pass_straight_through(family, name):
    trainer, engine, scheme = pair(family, name)
    for own, held in zip(trainer.buffers(), engine.buffers(), strict=True):
        held.data = own.data
    for own, held in zip(trainer.parameters(), engine.parameters(), strict=True):
        if own.bfloat16().float().equal(held):  # not quantised
            own.data = held.data.clone()
    before, plain = copy.deepcopy(trainer.state_dict()), trainer(token_ids()).logits
    match_quantization(trainer, scheme)
    ours, theirs = (model(token_ids()).logits for model in (trainer, engine))
    assert ours.equal(theirs) and not torch.allclose(ours, plain, atol=1e-3)
    (ours.square().sum() + theirs.square().sum()).backward()
    for own, held in zip(trainer.parameters(), engine.parameters(), strict=True):
        torch.testing.assert_close(own.grad, held.grad, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(trainer.state_dict(), before, atol=0, rtol=0)


def test_it_follows_an_update_a_copy_and_a_checkpointed_pass():
    trainer, _, scheme = pair("qwen3_moe", "int4")
    match_quantization(trainer, scheme)
    twin = copy.deepcopy(trainer).train()
    twin.gradient_checkpointing_enable()
    for model in (trainer, twin):
        model.model.layers[0].self_attn.q_proj.weight.data *= 2
        model(token_ids(), labels=token_ids()).loss.backward()
    torch.testing.assert_close([each.grad for each in twin.parameters()], [each.grad for each in trainer.parameters()])


def test_under_lora_the_base_is_rounded_and_the_adapter_is_not():
    trainer, _, scheme = pair("qwen3", "int4")
    plain = set(match_quantization(copy.deepcopy(trainer), scheme))
    assert set(match_quantization(get_peft_model(trainer, LoraConfig(target_modules=["q_proj"])), scheme)) == plain


@pytest.mark.parametrize(("name", "cut"), [("int4", 10), ("int4_group", 10), ("fp8_block", 1.5)])
def test_it_removes_the_mismatch_of_a_sampling_engine(name, cut):
    trainer, engine, scheme = pair("qwen3", name, torch.bfloat16)
    sampled = generate(engine, token_ids().tolist() * 8, 16)

    def k3():
        d = torch.cat(
            [
                row - torch.tensor(each.rollout_log_probs)
                for row, each in zip(score(trainer, sampled), sampled, strict=True)
            ]
        )
        return (d.expm1() - d).mean()

    before = k3()
    match_quantization(trainer, scheme)
    assert k3() < before / cut


@pytest.mark.parametrize("shape", [(256, 384), (200, 130), (3, 5)])
def test_block_fp8_is_verl_s_bit_for_bit(shape):
    """Packed experts, of which veRL sends each gate and each up projection alone."""
    weight = torch.randn(2, 2 * shape[0], shape[1], generator=torch.Generator().manual_seed(0))
    weight[0, :128, :128] = 0

    def restored(matrix):
        codes, scales = _scaled_fp8_blockwise_pytorch(matrix.bfloat16(), (128, 128))
        spread = scales[..., 0].repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (codes.float() * spread[: shape[0], : shape[1]]).bfloat16().float()

    expected = torch.stack([torch.cat([*map(restored, expert.chunk(2))]) for expert in weight])
    assert FP8.round(weight, parts=2).equal(expected)


def test_a_fused_matrix_is_rounded_as_its_projections_are():
    parts = [
        scale * torch.randn(rows, 40, generator=torch.Generator().manual_seed(0)) for rows, scale in ((288, 1), (96, 9))
    ]

    def fused(parts):
        return torch.cat([part.unflatten(0, (3, -1)) for part in parts], 1).flatten(0, 1)

    assert round_fused(FP8, [96, 32], fused(parts)).equal(fused([*map(FP8.round, parts)]))
    assert not FP8.round(fused(parts)).equal(fused([*map(FP8.round, parts)]))


def test_float32_routers_multiply_the_same_operands_without_rounding():
    model, seen = tiny("qwen3_moe", torch.bfloat16), []
    use_fp32_router(model)
    gate = model.model.layers[1].mlp.gate
    gate.register_forward_hook(lambda _, args, output: seen.append((args[0], output[0])))
    with torch.autocast("cpu", torch.bfloat16):
        model(token_ids(), labels=token_ids()).loss.backward()
    [(hidden, logits)] = seen
    torch.testing.assert_close(logits.double(), hidden.double() @ gate.weight.double().T, atol=1e-5, rtol=0)
    assert gate.weight.grad.any()


@pytest.mark.parametrize(
    ("family", "switch_on", "words"),
    [
        ("gpt_oss", functools.partial(match_quantization, scheme=FP8), "transposed or interleaved"),
        ("qwen3", functools.partial(match_quantization, scheme=Scheme(FP8.format, str.isdigit)), "covers no layer"),
        ("qwen3", lambda _: built_in_scheme("int4_groups", torch.bfloat16), "Did you mean"),
        ("qwen3", use_fp32_router, "finds no routers to work on: it is a dense model"),
    ],
)
def test_what_cannot_take_effect_is_refused(family, switch_on, words):
    with pytest.raises(TimError, match=words):
        switch_on(tiny(family))
