"""Faults modelled on public bug reports, for the live diagnosis. Each names its report, as OWNER/REPOSITORY#NUMBER.

`LATE` were chosen and written after the method was fixed.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.doctor.faults import repetition
from tim_plugin.hf.types import Model

_GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
# The settings of each model that is trained for these.
MODELS: dict[str, dict[str, Any]] = {
    "llama": _GROUPED | {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 16}},
    "gemma2": _GROUPED
    | {
        "final_logit_softcapping": 15.0,
        "attn_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 24,
        "sliding_window": 24,
    },
    "granite": _GROUPED
    | {"logits_scaling": 4.0, "embedding_multiplier": 6.0, "residual_multiplier": 0.5, "attention_multiplier": 0.125},
    "deepseek_v3": _LATENT | _EXPERTS | {"moe_intermediate_size": 32, "num_key_value_heads": 4, "head_dim": 8},
    "qwen3_moe": {},
    "mistral": _GROUPED | {"sliding_window": 12, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
}


@dataclass(frozen=True)
class Reported:
    """`settings` are as in `Fault`. The finding has to hold `words`. An engine that `hides` reports the checkpoint's
    config as its own, as one does whose code ignores a setting."""

    report: str
    name: str
    model: str
    cause: str
    side: str
    words: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    hides: bool = True


def rebuilt(**settings: object) -> list[Callable[[Model], None]]:
    """The same weights, in a model that was built with other settings."""

    def edit(model: Model) -> None:
        config = copy.deepcopy(model.config)
        for key, value in settings.items():
            setattr(config, key, config.rope_parameters | value if isinstance(value, dict) else value)
        other = type(model)(config).eval().requires_grad_(False)
        other.load_state_dict(model.state_dict())
        vars(model).update(vars(other))

    return [edit]


def _round_buffers(ending: str, model: Model) -> None:
    for name, values in model.named_buffers():
        if name.endswith(ending):
            values.copy_(values.bfloat16())


def _drop_out(model: Model) -> None:
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, __, output: torch.nn.functional.dropout(output, 0.1))


def _misrotate(model: Model) -> None:
    model.model.rotary_emb.register_forward_hook(lambda _, __, angles: (angles[0], angles[1].roll(1, -1)))


def _weigh_by_logits(model: Model) -> None:
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: (out[0], out[0].gather(1, out[2]).to(out[1]), out[2]))


def _post_norms_by_default(model: Model) -> None:
    for layer in model.model.layers:
        layer.post_attention_layernorm.eps = layer.post_feedforward_layernorm.eps = 1e-5


def _coarse_decode(model: Model) -> None:
    def rounded(_: object, __: object, output: Tensor) -> Tensor:
        return output.to(torch.float8_e4m3fn).to(output.dtype) if is_decoding[0] else output

    def note(_: object, __: object, inputs: dict[str, Any]) -> None:
        is_decoding[0] = inputs["hidden_states"].shape[1] == 1

    is_decoding = [False]
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(note, with_kwargs=True)
        for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.register_forward_hook(rounded)


def _engine(edits: list[Any], **more: Any) -> dict[str, Any]:
    return {"engine.edits": edits, **more}


def _trainer(edits: list[Any], **more: Any) -> dict[str, Any]:
    return {"trainer.edits": edits, **more}


_BIAS, _NO_CAP = [partial(_round_buffers, "correction_bias")], rebuilt(final_logit_softcapping=None)
_COLD = {"configured": {"temperature": 0.6}}
EARLY = [
    Reported(
        "verl-project/verl#7991",
        "fused head skips the soft cap",
        "gemma2",
        "soft_cap",
        "trainer",
        "left out",
        _trainer(_NO_CAP),
    ),
    Reported(
        "vllm-project/vllm#52173",
        "backend skips the soft cap",
        "gemma2",
        "soft_cap",
        "engine",
        "left out",
        _engine(_NO_CAP),
    ),
    Reported(
        "vllm-project/vllm#52158",
        "backend skips the logit scale",
        "granite",
        "logit_scale",
        "engine",
        "left out",
        _engine(rebuilt(logits_scaling=1.0)),
    ),
    Reported(
        "unslothai/unsloth#11277",
        "fused loss skips the logit scale",
        "granite",
        "logit_scale",
        "trainer",
        "left out",
        _trainer(rebuilt(logits_scaling=1.0)),
    ),
    Reported(
        "sgl-project/sglang#37133",
        "router bias loaded in bf16",
        "deepseek_v3",
        "router_bias",
        "engine",
        "",
        _engine(_BIAS),
    ),
    Reported(
        "NVIDIA/Megatron-LM#1482",
        "router bias cast with the model",
        "deepseek_v3",
        "router_bias",
        "trainer",
        "",
        _trainer(_BIAS),
    ),
    Reported(
        "NVIDIA/Megatron-LM#6305",
        "RoPE's factor stays at 8",
        "llama",
        "model_setting",
        "trainer",
        "factor is 8",
        _trainer(rebuilt(rope_parameters={"factor": 8.0})),
    ),
    Reported(
        "Human-Agent-Society/reef#536",
        "dropout while scoring",
        "llama",
        "dropout",
        "trainer",
        "",
        _trainer([_drop_out]),
    ),
    Reported(
        "huggingface/trl#6789",
        "log-probs after top-p",
        "llama",
        "truncated_sampling",
        "engine",
        "top_p=0.8",
        {"configured": {"top_p": 0.8}, "truncation": {"top_p": 0.8}},
    ),
    Reported(
        "huggingface/trl#4159",
        "log-probs before the temperature",
        "llama",
        "temperature",
        "engine",
        "",
        _COLD | {"reports_raw": True},
    ),
    Reported(
        "modelscope/ms-swift#8427",
        "trainer skips the temperature",
        "llama",
        "temperature",
        "trainer",
        "",
        _COLD | {"trainer.temperature": 1.0},
    ),
    Reported(
        "NVIDIA-NeMo/RL#3497",
        "penalty from generation_config.json",
        "llama",
        "logits_processor",
        "engine",
        "repetition penalty of 1.1",
        {"engine.processors": [partial(repetition, 1.1)]},
    ),
    Reported(
        "sgl-project/sglang#31449",
        "experts' scale skipped",
        "deepseek_v3",
        "model_setting",
        "engine",
        "routed_scaling_factor",
        _engine(rebuilt(routed_scaling_factor=1.0)),
    ),
    Reported(
        "pytorch/torchtitan#1448",
        "experts' weights not normalised",
        "deepseek_v3",
        "model_setting",
        "trainer",
        "norm_topk_prob",
        _trainer(rebuilt(norm_topk_prob=False)),
    ),
    Reported(
        "vllm-project/vllm#11252",
        "backend skips attention's soft cap",
        "gemma2",
        "model_setting",
        "engine",
        "attn_logit_softcapping",
        _engine(rebuilt(attn_logit_softcapping=None)),
    ),
    Reported(
        "NVIDIA-NeMo/Automodel#2549",
        "RoPE's frequencies cast with the model",
        "qwen3_moe",
        "model_setting",
        "trainer",
        "inv_freq is rounded",
        _trainer([partial(_round_buffers, "inv_freq")], prompt_lengths=(380, 400), rows=8),
    ),
    Reported(
        "MeetKai/functionary#265",
        "packed rows see each other",
        "llama",
        "packing_leak",
        "trainer",
        "",
        {"packs": True, "leaks": True},
    ),
    Reported(
        "NVIDIA-NeMo/RL#2981",
        "a wrong RoPE kernel",
        "llama",
        "module",
        "engine",
        "layers.0.self_attn",
        _engine([_misrotate]),
    ),
    Reported(
        "sgl-project/sglang#35160",
        "experts weighed by raw logits",
        "qwen3_moe",
        "module",
        "engine",
        "layers.0.mlp",
        _engine([_weigh_by_logits]),
    ),
]
LATE = [
    Reported(
        "vllm-project/vllm#56066",
        "rope_theta falls back to 10000",
        "mistral",
        "model_setting",
        "engine",
        "rope_theta is 10000",
        _engine(rebuilt(rope_parameters={"rope_theta": 1e4})),
    ),
    Reported(
        "huggingface/nanotron#173",
        "rope_theta is not read",
        "mistral",
        "model_setting",
        "trainer",
        "rope_theta is 10000",
        _trainer(rebuilt(rope_parameters={"rope_theta": 1e4})),
    ),
    Reported(
        "ROCm/ATOM#546",
        "fallback ignores the window",
        "mistral",
        "model_setting",
        "engine",
        "sliding_window",
        _engine(rebuilt(sliding_window=None)),
    ),
    Reported(
        "huggingface/transformers#39408",
        "window one too wide",
        "mistral",
        "model_setting",
        "trainer",
        "sliding_window is 13",
        _trainer(rebuilt(sliding_window=13)),
    ),
    Reported(
        "huggingface/candle#3745",
        "SiLU in place of GELU",
        "gemma2",
        "model_setting",
        "engine",
        "hidden_activation",
        _engine(rebuilt(hidden_activation="silu")),
    ),
    Reported(
        "OpenNMT/CTranslate2#1882",
        "residual multiplier missing",
        "granite",
        "model_setting",
        "engine",
        "residual_multiplier",
        _engine(rebuilt(residual_multiplier=1.0)),
    ),
    Reported(
        "NVIDIA-NeMo/Megatron-Bridge#5712",
        "some norms keep their default epsilon",
        "gemma2",
        "model_setting",
        "trainer",
        "eps is 1e-05",
        _trainer([_post_norms_by_default]),
    ),
    Reported(
        "NVIDIA-NeMo/RL#4018",
        "prefix cache outlives a sync",
        "llama",
        "stale_prefix_cache",
        "engine",
        "",
        {"cache_version": 0},
    ),
    Reported(
        "sgl-project/sglang#25790",
        "decoding loses precision",
        "llama",
        "decode",
        "engine",
        "",
        _engine([_coarse_decode]),
    ),
    Reported(
        "OpenPipe/ART#140",
        "top-k from generation_config.json",
        "granite",
        "truncated_sampling",
        "engine",
        "top_k=5",
        {"truncation": {"top_k": 5}},
    ),
    Reported(
        "GMISWE/tinker-cloud#26",
        "trainer tempers by a fixed 0.7",
        "mistral",
        "temperature",
        "trainer",
        "0.70",
        {"trainer.temperature": 0.7},
    ),
]
