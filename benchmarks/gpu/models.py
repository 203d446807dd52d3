"""Stock Hugging Face models of given shapes, with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from benchmarks.gpu.shapes import Shape


def config_of(shape: Shape) -> PreTrainedConfig:
    settings: dict[str, object] = {"tie_word_embeddings": True, "intermediate_size": shape.intermediate}
    if shape.experts:
        settings = {"moe_intermediate_size": shape.intermediate, "norm_topk_prob": True}
        settings |= {"num_experts": shape.experts, "num_experts_per_tok": shape.top_k}
    return AutoConfig.for_model(
        "qwen3_moe" if shape.experts else "qwen3",
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_width,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        initializer_range=shape.hidden**-0.5,  # activations and logits of about 1, at any width
        **settings,
    )


def build(shape: Shape, device: str) -> PreTrainedModel:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16).eval()
