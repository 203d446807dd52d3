import copy
import json

import pytest
from omegaconf import OmegaConf
from transformers import DeepseekV3Config, GPT2Config

from tests.adapters.verl.configs import composed
from tim_adapters.verl.compat import model_skeleton
from tim_adapters.verl.launch import prepare
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout
from tim_plugin.hf.routers import route_layout

THEIRS = "algorithm.rollout_correction"
DISTILL = "distillation.enabled=true distillation.distillation_loss.use_task_rewards=false"
TOP_K_ALONE = "distillation.distillation_loss={loss_mode:forward_kl_topk,use_policy_gradient:false}"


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
            "+tim=moe model_engine=megatron @model.use_fused_kernels=true @model.use_remove_padding=false",
            {"actor.megatron.router_replay.mode": "R3", "model.use_fused_kernels": True},
        ),
        (
            f"+tim=moe model_engine=veomni @actor.veomni.router_replay.mode=R3 {DISTILL} {TOP_K_ALONE}",
            {"actor.veomni.router_replay.mode": "disabled", "rollout.enable_rollout_routing_replay": True},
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
        ("+tim=dense model_engine=torchtitan", "trainer 'torchtitan'"),
        ("+tim=moe model_engine=veomni @actor.veomni.router_replay.mode=R2", "R2, which replays the trainer's own"),
        (f"+tim=opsm {DISTILL}", "opsm would drop"),
        (f"+tim=bypass {DISTILL} {TOP_K_ALONE}", "bypass needs the policy's"),
        ("+tim=moe model_engine=megatron @actor.megatron.router_replay.mode=R2", "R2"),
        ("+tim=moe model_engine=megatron @actor.megatron.pad_to_length=true", "veRL replays no routes"),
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


@pytest.mark.parametrize("theirs", ["rollout_is=token", "bypass_mode=True"])
@pytest.mark.parametrize("recipe", ["moe", "dense"])
def test_the_script_s_own_correction_takes_the_place_of_the_recipe_s_tis(recipe, theirs, capsys):
    config = configured(f"+tim={recipe} {THEIRS}.{theirs}")
    before, tim = copy.deepcopy(config.algorithm), prepare(config)
    assert tim.fp32_lm_head and not tim.corrections and config.algorithm == before
    assert f"{THEIRS}.{theirs} takes the place of the recipe's tis" in capsys.readouterr().out
    with pytest.raises(TimError, match=r"correct twice|bypass skips"):
        prepare(configured(f"+tim={recipe} {THEIRS}.{theirs} ++tim.corrections.tis.upper=3"))


def test_a_checkpoint_s_own_code_is_built_only_for_a_trainer_that_runs_it(tiny_moe, tmp_path):
    """Kimi K2's sizes. As in DeepSeek's family, the model's file imports a name that transformers has dropped."""
    settings = DeepseekV3Config(first_k_dense_replace=1, n_routed_experts=384, n_group=1, topk_group=1).to_dict()
    own = {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "model.DeepseekV3ForCausalLM"}
    settings |= {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "auto_map": own}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "model.py").write_text("from transformers.utils.import_utils import a_dropped_name")
    (tmp_path / "settings.py").write_text(
        "from transformers import PretrainedConfig\nclass Config(PretrainedConfig):\n    model_type = 'kimi_k2'"
    )
    launch = f"@model.path={tmp_path} @model.tokenizer_path={tiny_moe} @model.trust_remote_code=true"
    assert find_layout(configured(f"model_engine=megatron {launch}")) == RouteLayout(tuple(range(1, 61)), 61, 384, 8)
    with pytest.raises(TimError, match=r"cannot build the model kimi_k2.*a_dropped_name"):
        find_layout(configured(launch))
