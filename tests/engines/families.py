"""Small checkpoints of the families that people train."""

import json
import re

import torch
from safetensors.torch import load_file
from torch.nn.functional import max_pool2d
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

BLOCK = 128
_TEXT = {
    **{"vocab_size": 100, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 256},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False},
}
_MOE = {"moe_intermediate_size": 256, "num_experts_per_tok": 2}
_GROUPED = {**_MOE, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 256}
_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}


def _with_tower(text, sections, **tower):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, "mrope_interleaved": True}
    return {"text_config": _TEXT | text | {"rope_parameters": rope}, "vision_config": _TOWER | tower}


_DELTA_NET = {
    **{"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
# Each family's model type and settings. Llama has one KV head, which two ranks both hold.
FAMILIES = {
    "Llama": ("llama", _TEXT | {"num_key_value_heads": 1}),
    "Qwen3": ("qwen3", _TEXT),
    "Qwen3-MoE": ("qwen3_moe", _TEXT | _MOE | {"num_experts": 4}),
    "Qwen3.5": ("qwen3_5", _with_tower(_DELTA_NET, [6, 5, 5], deepstack_visual_indexes=[])),
    "Qwen3.5-MoE": (
        "qwen3_5_moe",
        _with_tower(_DELTA_NET | _MOE | {"num_experts": 4}, [6, 5, 5], deepstack_visual_indexes=[]),
    ),
    "Qwen3-VL": ("qwen3_vl", _with_tower({}, [24, 20, 20], deepstack_visual_indexes=[0])),
    "Gemma 3": ("gemma3_text", _TEXT | {"tie_word_embeddings": True, "sliding_window": 64}),
    "DeepSeek-V3": (
        "deepseek_v3",
        _TEXT
        | _GROUPED
        | {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 128, "topk_method": "noaux_tc", "moe_layer_freq": 1}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}},
    ),
    "GLM-4 MoE": ("glm4_moe", _TEXT | _GROUPED | {"attention_bias": True, "use_qk_norm": True}),
    "gpt-oss": ("gpt_oss", _TEXT | {"num_local_experts": 4, "swiglu_limit": 7.0, "num_experts_per_tok": 2}),
    "Nemotron-H": (
        "nemotron_h",
        {key: value for key, value in _TEXT.items() if key != "num_hidden_layers"}
        | {"layers_block_type": ["mamba", "attention", "mlp"], "use_mamba_kernels": False}
        | {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 16},
    ),
}
QUANTISED = ("Qwen3", "Qwen3-MoE", "DeepSeek-V3")


def write(family, folder):
    """Returns the tensors under the checkpoint's names, in float32, with none of them constant."""
    kind, settings = FAMILIES[family]
    auto = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    torch.manual_seed(0)
    auto.from_config(AutoConfig.for_model(kind, **settings)).save_pretrained(folder)
    weights = moved(load_file(folder / "model.safetensors"), 0.01)
    # transformers saves Nemotron's embedding under another name than its maker's checkpoints have.
    return {
        name.replace(".embedding.", ".embeddings."): values + 5 * ("correction_bias" in name)
        for name, values in weights.items()
    }


def moved(weights, step=1e-3):
    return {name: values + step * torch.randn_like(values) for name, values in weights.items()}


def declare_fp8(folder):
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    # As veRL does. vLLM would otherwise hold Qwen's routers in FP8, with scales that nothing loads.
    scheme["ignored_layers"] = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
    (folder := folder / "fp8").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return folder


def in_fp8(weights):
    """Each projection with a scale for each block, as in Qwen's and DeepSeek's FP8 checkpoints."""
    found = dict(weights)
    for name, values in weights.items():
        if re.search(r"_proj\w*\.weight", name):
            scales = max_pool2d(values.abs()[None], BLOCK, ceil_mode=True)[0] / 448
            spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(values), : values.size(1)]
            found |= {name: (values / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    return found


def last(weights, pattern):
    return max(name for name in weights if re.search(pattern, name) and "visual" not in name)
