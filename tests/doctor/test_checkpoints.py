"""Checkpoints whose layers depend on the type of their buffers, or look at that of their weights."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.doctor.records import causes, save
from tim_plugin.doctor.rescore.models import load_reference
from tim_plugin.hf.loading import load_model
from tim_plugin.hf.widening import as_held

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "minimax": {"num_local_experts": 2, "block_size": 8},
    "xglm": {"ffn_dim": 32},
    "falcon_mamba": {"state_size": 4},
    # Its router's bias stays in float32 when it is loaded in bfloat16.
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
IDS = torch.randint(3, 96, (6, 20), generator=torch.Generator().manual_seed(0))
PROMPT = 4


def checkpoint(folder, family, dtype):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.3)
    model.save_pretrained(folder)
    return str(folder)


def buffer_types(model):
    return {name: buffer.dtype for name, buffer in model.named_buffers()}


@torch.no_grad()
@pytest.mark.parametrize("family", ["falcon_h1", "minimax", "xglm", "glm4_moe"])
def test_a_float32_checkpoint_with_rounded_weights_computes_as_if_loaded_in_bfloat16(tmp_path, family):
    folder = checkpoint(tmp_path, family, torch.float32)
    model = load_reference(folder, [], "cpu", False).model
    expected = load_model(folder, torch.bfloat16)
    before = buffer_types(model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    with as_held(model):
        assert buffer_types(model) == buffer_types(expected)
        assert model(IDS).logits.equal(expected(IDS).logits)
    assert buffer_types(model) == before


@torch.no_grad()
def test_a_head_whose_input_is_cast_to_its_weight_s_type_computes_in_float32(tmp_path, as_if_large):
    folder = checkpoint(tmp_path, "falcon_mamba", torch.bfloat16)
    model = load_reference(folder, [], "cpu", False).model
    torch.testing.assert_close(model(IDS).logits, load_model(folder, torch.float32)(IDS).logits)
    model.base_model(IDS)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@torch.no_grad()
@pytest.mark.parametrize("family", ["falcon_h1", "minimax"])
def test_the_doctor_rescores_with_a_float32_checkpoint_that_has_float_buffers(tim, tmp_path, family):
    folder = checkpoint(tmp_path / "model", family, torch.float32)
    logits = load_model(folder, torch.bfloat16)(IDS).logits[:, PROMPT - 1 : -1].float()
    log_probs = logits.log_softmax(-1).gather(2, IDS[:, PROMPT:, None])[..., 0]
    records = [
        {
            "token_ids": ids.tolist(),
            "mask": [0] * PROMPT + [1] * len(row),
            "rollout_log_probs": [None] * PROMPT + row.tolist(),
            "trainer_log_probs": [None] * PROMPT + row.tolist(),
            "temperature": 1.0,
        }
        for ids, row in zip(IDS, log_probs, strict=True)
    ]
    code, result = tim("doctor", save(tmp_path / "capture.jsonl", records), "--model", folder)
    assert code == 0
    assert causes(result) == []
