"""What start-up derives from kept sets, score centering, matched quantisation, fp16 and float32 routers."""

import pytest
import torch
from omegaconf import OmegaConf

from tests.adapters.verl.test_engine_settings import APART, MTP, defaults, start  # noqa: F401  (fixtures)
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch
from tim_plugin import TimError

# ruff: noqa: F811
KEPT, CENTRED = "tim.sampling_replay=kept_set @rollout.top_p=0.9", "tim.score_centering=true"
MATCH, FP16, ROUTER = "tim.match_quantization=true", "tim.fp16=true", "tim.fp32_router=true"
FP8, MEGATRON = f"{MATCH} @rollout.quantization=fp8", "@actor.strategy=megatron"
VLLM, SGLANG = "vllm-0.24.0", "sglang-0.5.14"
_OWN, _TRANSFORMER = "rollout.engine_kwargs.vllm", "actor.megatron.override_transformer_config"


@pytest.mark.parametrize(
    ("engine", "overrides", "derived"),
    [
        (
            VLLM,
            KEPT,
            {"rollout.top_k": 256, "rollout.logprobs_mode": "processed_logprobs", f"{_OWN}.max_logprobs": 328},
        ),
        (VLLM, f"{KEPT} @rollout.top_k=8", {"rollout.top_k": 8, f"{_OWN}.return_sampling_mask": None}),
        ("vllm-0.28.0", KEPT, {f"{_OWN}.return_sampling_mask": True, f"{_OWN}.max_logprobs": 20}),
        ("vllm-0.36.0", f"{KEPT} @rollout.val_kwargs.temperature=1", {f"{_OWN}.return_sampling_mask": None}),
        (SGLANG, "tim.sampling_replay=kept_set", {"rollout.top_k": -1}),
        (
            VLLM,
            "tim.sampling_replay=true @rollout.top_p=0.9",
            {"rollout.top_k": -1, "rollout.logprobs_mode": "raw_logprobs"},
        ),
        (VLLM, CENTRED, {"actor.policy_loss.loss_mode": "tim_score_centering", f"{_OWN}.max_logprobs": 128}),
        (SGLANG, f"{KEPT} {MEGATRON} @model.use_fused_kernels=true", {"model.use_fused_kernels": False}),
        (SGLANG, FP16, {"rollout.dtype": "float16", "ref.fsdp_config.mixed_precision.param_dtype": "fp16"}),
        (VLLM, f"{FP16} {MEGATRON}", {"rollout.dtype": "float16", "actor.megatron.dtype": "float16"}),
        (VLLM, f"{ROUTER} tim.fp32_lm_head=true", {f"{_OWN}.additional_config.tim.fp32_router": True}),
        (SGLANG, f"{ROUTER} {MEGATRON}", {f"{_TRANSFORMER}.moe_router_dtype": "fp32"}),
        (VLLM, f"{FP8} {MEGATRON}", {f"{_TRANSFORMER}.gradient_accumulation_fusion": False}),
    ],
)
def test_settings_follow_and_a_second_start_changes_nothing(start, engine, overrides, derived):
    config = start(engine, overrides)
    assert {key: OmegaConf.select(config.actor_rollout_ref, key) for key in derived} == derived
    before = OmegaConf.to_container(config)
    prepare(config)
    assert OmegaConf.to_container(config) == before


@pytest.mark.parametrize(
    ("engine", "overrides", "words"),
    [
        (VLLM, "tim.sampling_replay=kept", "expected true, false or kept_set"),
        (SGLANG, f"{KEPT} {MTP}", "kept_set does not work with speculative decoding"),
        (VLLM, f"{CENTRED} {APART}", "score_centering does not work with disaggregation"),
        (VLLM, f"{CENTRED} tim.sampling_replay=true @rollout.top_k=5", "Add ..tim.sampling_replay=kept_set"),
        (VLLM, f"{CENTRED} @actor.policy_loss.loss_mode=gspo", "it is a loss itself"),
        (VLLM, f"{CENTRED} algorithm.rollout_correction.rollout_is=token", "would not centre"),
        (VLLM, f"{CENTRED} tim.exact=true", "makes it unnecessary"),
        (VLLM, MATCH, "quantise no weights"),
        (VLLM, f"{MATCH} %quantization=experts_int8", "weight sync does not handle"),
        (VLLM, f"{MATCH} @rollout.quantization=ascend", "does not know"),
        (
            VLLM,
            f"{MATCH} @rollout.quantization=torchao @rollout.quantization_config_file=gone",
            "gone, which cannot be",
        ),
        (SGLANG, f"{FP8} @model.lora.merge=true", "model.lora.merge"),
        (SGLANG, f"{FP8} @rollout.dtype=float16", "quantised weights would differ"),
        (VLLM, f"{FP16} @actor.fsdp_config.mixed_precision.param_dtype=fp32", "param_dtype=fp32"),
        (VLLM, f"{FP16} @rollout.checkpoint_engine.backend=mooncake", "sends weights as bfloat16"),
        ("sglang-0.5.8", ROUTER, "loads no plugins"),
        (VLLM, f"{ROUTER} @actor.strategy=veomni", "the trainer 'veomni'"),
    ],
)
def test_what_cannot_take_effect_is_refused(start, engine, overrides, words):
    with pytest.raises(TimError, match=words):
        start(engine, overrides)


def test_the_scheme_is_the_rollout_s_own(start, monkeypatch):
    monkeypatch.setenv("SGLANG_FP8_IGNORED_LAYERS", "model.layers.0")
    config = start(SGLANG, f"{FP8} {FP16}")
    scheme = engine_named("sglang").scheme(Launch(config, prepare(config)))
    assert (scheme.dtype, scheme.format.rows, scheme.format.columns) == (torch.float16, 128, 128)
    assert [scheme.covers(f"model.layers.{layer}.mlp.up_proj.weight") for layer in (0, 1)] == [False, True]
