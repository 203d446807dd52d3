"""Tiny random models of any transformers family."""

import functools
import importlib.util
import re
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, EXPERTS = 96, 8

# Each applies to the families whose config has that key.
SMALL = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_hidden_layers": 3,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 1,
    **dict.fromkeys(["hidden_size", "intermediate_size", "intermediate_size_mlp", "ffn_hidden_size"], 32),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "expert_ffn_hidden_size"], 16),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "linear_num_key_heads"], 2),
    **dict.fromkeys(["linear_num_value_heads", "index_n_heads"], 2),
    **dict.fromkeys(["head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "index_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "global_head_dim", "kv_channels"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"], 2),
}
MLA = {"head_dim": 8}
FAMILIES = {
    "axk1": MLA,
    "axk2": MLA,
    "bailing_hybrid": {**MLA, "num_expert_group": 4, "num_experts_per_token": 2},
    "beam": {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "dbrx": {
        "d_model": 32,
        "n_heads": 2,
        "n_layers": 3,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": 2},
    },
    "deepseek_v2": MLA,
    "deepseek_v3": MLA,
    "deepseek_v4": {"num_hidden_layers": 5, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 8},
    "doge": {"is_moe": True, "num_experts": 16},
    "gemma4_text": {"enable_moe_block": True},
    "glm4_moe_lite": MLA,
    "glm_moe_dsa": {**MLA, "num_hidden_layers": 5, "index_topk": 4},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 4,
    },
    "jamba": {"num_hidden_layers": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"num_expert_group": 4, "num_experts_per_token": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "longcat_flash": {**MLA, "num_layers": 2, "num_hidden_layers": 4, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 4,
        "chunk_size": 4,
        "use_mamba_kernels": False,
    },
    "qwen3_5_moe_text": {"num_hidden_layers": 4},
    "qwen3_next": {"num_hidden_layers": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny(family="qwen3_moe", dtype=torch.float32, seed=0, **settings):
    defaults = AutoConfig.for_model(family).to_dict()
    small = {key: value for key, value in SMALL.items() if key in defaults}
    config = AutoConfig.for_model(family, **{**small, **FAMILIES.get(family, {}), **settings})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for parameter in model.parameters():
        if parameter.dim() > 1 and not parameter.any():  # some routers start at zero, where all experts tie
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@functools.cache
def moe_families():
    """The causal-LM families whose modelling code defines a router or experts, each under its text-only name."""
    root = Path(importlib.util.find_spec("transformers").origin).parent / "models"
    found = []
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        folder = model_type_to_module_name(family)
        source = root / folder / f"modeling_{folder}.py"
        if f"{family}_text" in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or not source.exists():
            continue
        if re.search(r"^class \w+(Experts|Router|MoE|Moe|MoeBlock|TopKGating)\(", source.read_text(), re.MULTILINE):
            found.append(family)
    return sorted(found)


def token_ids(batch=2, tokens=9, seed=1):
    return torch.randint(1, VOCABULARY, (batch, tokens), generator=torch.Generator().manual_seed(seed))


def random_routes(layout, batch=2, tokens=9, seed=2):
    noise = torch.rand(
        batch, tokens, len(layout.moe_layers), layout.experts, generator=torch.Generator().manual_seed(seed)
    )
    return noise.argsort(-1)[..., : layout.top_k]


def loss_of(model, ids, **inputs):
    logits = model(input_ids=ids, use_cache=False, **inputs).logits
    return logits, torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.roll(-1, 1).flatten())


def gradients(model):
    """Takes them, and leaves the model with none."""
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    model.zero_grad()
    assert found
    return found


def step(model, ids, **inputs):
    logits, loss = loss_of(model, ids, **inputs)
    loss.backward()
    return {"logits": logits.detach(), **gradients(model)}


def assert_identical(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)
