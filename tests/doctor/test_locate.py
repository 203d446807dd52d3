import copy
import functools

import pytest
import torch

from tests.align.models import moe_families, tiny, token_ids
from tim_plugin import TimError, generate, locate

SIZES = {"gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 2}}
FAMILIES = ["llama", "gpt2", "gemma2", "qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoehybrid", "qwen3_next"]
# transformers' own code raises for the first two here, and the built-in engine refuses the cache of the third.
# The last has a real gap, of 3 nats, and `locate` names its indexer.
LEFT_OUT = ["doge", "minimax", "deepseek_v4", "glm_moe_dsa"]


@functools.cache
def healthy(family):
    """A float32 model, and what its bfloat16 copy samples."""
    model = tiny(family, **SIZES.get(family, {})).eval()
    return model, generate(half(model), token_ids(2, 16).tolist(), 8)


def half(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


def spoil(module, size=0.05):
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters(recurse=False):
        weight.data += size * weight.float().square().mean().sqrt() * torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(
    "family",
    [
        *FAMILIES,
        *(pytest.param(each, marks=pytest.mark.sweep) for each in moe_families() if each not in FAMILIES + LEFT_OUT),
    ],
)
def test_rounding_alone_gives_no_module(family):
    model, rows = healthy(family)
    for trainer in (model, half(model)):
        found = locate(half(model), trainer, rows)
        assert found.module is None and found.tokens == 48
        assert trainer is not model or max(found.layers.values()) > 0.05


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.1.self_attn.o_proj"),
        ("llama", "model.layers.2.post_attention_layernorm"),
        ("llama", "model.embed_tokens"),
        ("llama", "lm_head"),
        ("gpt2", "transformer.h.1.mlp.c_fc"),
        ("qwen3_moe", "model.layers.1.mlp.experts"),
        ("qwen3_moe", "model.layers.2.mlp.gate"),
        ("qwen3_moe", "model.layers.0.self_attn.k_norm"),
        ("deepseek_v3", "model.layers.1.mlp.shared_experts.up_proj"),
        ("granitemoehybrid", "model.layers.2.mamba.in_proj"),
        ("granitemoehybrid", "model.layers.0.mamba"),
        ("qwen3_next", "model.layers.1.linear_attn.out_proj"),
    ],
)
def test_the_planted_module_is_named(family, name):
    model, rows = healthy(family)
    engine = half(model)
    spoil(engine.get_submodule(name))
    found = locate(engine, model, rows)
    assert (found.module, found.phase) == (name, "prefill") and found.position <= 2
    assert sum(ratio > 1 for ratio in found.layers.values()) == 1, "a difference spread to other layers"


def test_a_fault_of_decoding_alone():
    model, rows = healthy("llama")
    engine, name = half(model), "model.layers.1.mlp.down_proj"
    engine.get_submodule(name).register_forward_hook(lambda _, __, out: out * 1.05 if out.shape[1] == 1 else out)
    found = locate(engine, half(model), rows)
    assert (found.module, found.phase, found.position) == (name, "decode", 16)


def test_a_fault_that_starts_late_in_a_long_row():
    model = tiny("mistral", sliding_window=300, max_position_embeddings=512, num_hidden_layers=1).eval()
    engine = tiny("mistral", sliding_window=None, max_position_embeddings=512, num_hidden_layers=1).eval()
    found = locate(engine, model, generate(engine, token_ids(1, 280).tolist(), 60))
    assert (found.module, found.position) == ("model.layers.0.self_attn", 300)


def test_what_comes_after_the_head_counts_as_the_head():
    engine, trainer = (tiny("gemma2", final_logit_softcapping=cap).eval() for cap in (2.0, None))
    found = locate(engine, trainer, generate(engine, token_ids().tolist(), 8))
    assert found.module == "lm_head" and "lm_head" in str(found).splitlines()[-1]


def test_the_models_and_the_random_state_are_left_as_they_were():
    model, rows = tiny("gpt2", **SIZES["gpt2"]).train(), healthy("gpt2")[1]
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert locate(model, model, rows).module is None
    assert torch.get_rng_state().equal(state) and all(module.training for module in model.modules())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_what_cannot_be_compared_is_refused():
    model, rows = healthy("llama")
    with pytest.raises(TimError, match="no layer of the same name"):
        locate(model, healthy("gpt2")[0], rows)
    with pytest.raises(TimError, match="sampled token"):
        locate(model, model, [])
    with pytest.raises(TimError, match="the trainer is a str"):
        locate(model, "gpt2", rows)
