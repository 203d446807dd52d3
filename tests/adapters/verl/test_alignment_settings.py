import copy

import pytest
from omegaconf import OmegaConf
from transformers import GPT2Config

from tests.adapters.verl.configs import composed
from tim_adapters.verl.compat import model_skeleton
from tim_adapters.verl.launch import prepare
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout
from tim_plugin.hf.routers import route_layout


def find_layout(config):
    return route_layout(model_skeleton(config))


def configured(overrides):
    return composed(*overrides.replace("@", "actor_rollout_ref.").split())


@pytest.mark.parametrize(
    ("overrides", "derived"),
    [
        (
            "+tim=moe @model.use_fused_kernels=true +@rollout.engine_kwargs.vllm.additional_config.mine=1",
            {
                "rollout.enable_rollout_routing_replay": True,
                "model.use_fused_kernels": False,
                "rollout.engine_kwargs.vllm.additional_config": {
                    "mine": 1,
                    "tim": {"fp32_lm_head": True, "temperature": 1.0},
                },
            },
        ),
        (
            "+tim=moe model_engine=megatron @rollout.name=sglang",
            {"actor.megatron.router_replay.mode": "R3", "rollout.engine_kwargs.sglang.enable_fp32_lm_head": True},
        ),
        (
            "+tim=moe model_engine=megatron @actor.megatron.router_replay.mode=R3",
            {"actor.megatron.router_replay.mode": "R3"},
        ),
        (
            "++tim.sampling_replay=true @rollout.temperature=0.6",
            {
                "rollout.logprobs_mode": "raw_logprobs",
                "rollout.engine_kwargs.vllm.additional_config.tim.temperature": 0.6,
            },
        ),
    ],
)
def test_one_switch_sets_both_sides(overrides, derived):
    config = configured(overrides)
    prepare(config)
    once = copy.deepcopy(config)
    assert {key: OmegaConf.select(config.actor_rollout_ref, key) for key in derived} == derived
    prepare(config)
    assert config == once


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+tim=moe @rollout.name=trtllm", "rollout engine 'trtllm'"),
        ("+tim=dense model_engine=veomni", "trainer 'veomni'"),
        ("+tim=moe +@rollout.engine_kwargs.vllm.speculative_config.method=ngram", "routing_replay .* speculative"),
        ("+tim=dense @rollout.name=sglang +@rollout.engine_kwargs.sglang.speculative_algorithm=EAGLE", "speculative"),
        ("++tim.sampling_replay=true @model.mtp.enable=true @model.mtp.enable_rollout=true", "speculative"),
        ("+tim=dense @model.lora_rank=8", "LoRA adapter served by vllm.*lora.merge=true"),
        ("+tim=moe @model.lora_rank=8 @rollout.name=sglang", "LoRA adapter served by sglang"),
        ("+tim=moe model_engine=megatron @actor.megatron.router_replay.mode=R2", "R2"),
        ("+tim=dense model_engine=megatron @model.use_fused_kernels=true", "use_fused_kernels=False"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(TimError, match=message):
        prepare(configured(overrides))


def test_the_layout_comes_from_the_config_alone_and_a_dense_model_is_refused(tiny_moe, tmp_path):
    assert find_layout(configured(f"@model.path={tiny_moe}")) == RouteLayout((0, 1), 2, 4, 2)
    GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    with pytest.raises(TimError, match="routes of gpt2 cannot be replayed"):
        find_layout(configured(f"@model.path={tmp_path} @model.tokenizer_path={tiny_moe}"))
