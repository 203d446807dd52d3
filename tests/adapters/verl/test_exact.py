import copy
import json
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf
from transformers import GPT2Config, JambaConfig, Qwen3NextConfig

from tests.adapters.verl.test_alignment_settings import configured
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch
from tim_adapters.verl.trainer.exact import ExactRun
from tim_plugin import TimError
from tim_plugin.serve.options import ServeOptions


def exact_run(overrides):
    config = configured(f"+tim=exact {overrides}")
    return ExactRun(Launch(config, prepare(config)))


@pytest.mark.parametrize(
    ("overrides", "dtype"), [("", "bfloat16"), ("+@actor.fsdp_config.mixed_precision.param_dtype=fp32", "float32")]
)
def test_one_switch_sets_both_sides(overrides, dtype):
    config = configured(f"+tim=[exact,tis] @rollout.name=tim @model.use_fused_kernels=true {overrides}")
    assert not prepare(config).bypass  # decided batch by batch, so that TIS still corrects lag
    once, rollout = copy.deepcopy(config), config.actor_rollout_ref.rollout
    assert (rollout.name, rollout.dtype, rollout.tensor_model_parallel_size) == ("tim", dtype, 1)
    assert rollout.engine_kwargs.tim.exact and not OmegaConf.select(config, "actor_rollout_ref.model.use_fused_kernels")
    prepare(config)
    assert config == once


def test_vllm_stays_sharded_and_keeps_its_decode_graphs_and_the_user_s_options():
    given = "+@rollout.engine_kwargs.vllm.compilation_config.cudagraph_capture_sizes=[1,8]"
    config = configured(f"+tim=exact @rollout.expert_parallel_size=2 +@model.override_config.rms_norm_eps=0.5 {given}")
    prepare(config)
    once, rollout = copy.deepcopy(config), config.actor_rollout_ref.rollout
    assert (rollout.name, rollout.tensor_model_parallel_size) == ("vllm", 2)
    compilation = {"cudagraph_capture_sizes": [1, 8], "mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    assert rollout.engine_kwargs.vllm.compilation_config == compilation
    options = ServeOptions.of(rollout.engine_kwargs.vllm.hf_overrides)
    assert options == ServeOptions(overrides={"rms_norm_eps": 0.5}, expert_parallel=True)
    prepare(config)
    assert config == once


def test_sglang_is_told_of_the_adapter():
    config = configured("+tim=exact @rollout.name=sglang @model.lora_rank=8 @model.target_modules=[q_proj]")
    prepare(config)
    overrides = json.loads(config.actor_rollout_ref.rollout.engine_kwargs.sglang.json_model_override_args)
    adapter = ServeOptions.of(SimpleNamespace(**overrides)).adapter
    assert (adapter["r"], adapter["target_modules"]) == (8, ["q_proj"])


def test_a_hybrid_in_sglang_gets_a_prefix_cache_that_needs_only_last_states(tmp_path):
    Qwen3NextConfig().save_pretrained(tmp_path)
    line = f"+tim=exact @rollout.name=sglang @model.path={tmp_path}"
    prepare(config := configured(line))
    options = config.actor_rollout_ref.rollout.engine_kwargs.sglang
    assert (options.disable_overlap_schedule, options.page_size) == (True, 1)
    for setting in ("page_size=64", "mamba_radix_cache_strategy=extra_buffer"):
        with pytest.raises(TimError, match=setting):
            prepare(configured(f"{line} +@rollout.engine_kwargs.sglang.{setting}"))
    prepare(config := configured(f"{line} +@rollout.engine_kwargs.sglang.disable_radix_cache=true"))
    assert "disable_overlap_schedule" not in config.actor_rollout_ref.rollout.engine_kwargs.sglang


def test_without_an_engine_the_built_in_one_is_chosen():
    config = configured("+tim=exact")
    config.actor_rollout_ref.rollout.name = "???"
    prepare(config)
    assert config.actor_rollout_ref.rollout.name == "tim"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model_engine=megatron", "the trainer 'megatron'"),
        ("@rollout.quantization=fp8", "rollout.quantization=null"),
        ("@rollout.top_p=0.9", r"\+\+tim.sampling_replay=true"),
        ("@actor.ulysses_sequence_parallel_size=2", "ulysses_sequence_parallel_size=1"),
        ("@model.lora.merge=true", "lora.merge=False"),
        ("@rollout.name=tim @rollout.pipeline_model_parallel_size=3", "3 stages on one node"),
        ("@rollout.pipeline_model_parallel_size=2", "pipeline_model_parallel_size=2 in vllm"),
        ("@rollout.name=sglang @rollout.data_parallel_size=2", "data_parallel_size=2 in sglang"),
        ("@rollout.name=trtllm", "the rollout engine 'trtllm'"),
        ("++tim.routing_replay=true", "rollout.name=tim"),
        ("+@rollout.engine_kwargs.vllm.kv_cache_dtype=fp8", "kv_cache_dtype=fp8"),
        ("+@rollout.engine_kwargs.vllm.speculative_config.method=ngram", "speculative_config"),
        ("@rollout.name=sglang +@rollout.engine_kwargs.sglang.enable_torch_compile=true", "enable_torch_compile"),
    ],
)
def test_a_setting_that_would_break_exactness_is_refused(overrides, message):
    with pytest.raises(TimError, match=message):
        prepare(configured(f"+tim=exact {overrides}"))


def test_a_model_that_cannot_be_exact_is_refused_before_any_worker_starts(tiny_moe, tmp_path):
    model = f"@model.path={tmp_path} @model.tokenizer_path={tiny_moe}"
    JambaConfig(architectures=["JambaForCausalLM"], num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.raises(TimError, match="jamba cannot be made exact"):
        exact_run(model)
    GPT2Config(architectures=["GPT2LMHeadModel"], n_layer=1).save_pretrained(tmp_path)
    with pytest.raises(TimError, match="dropout") as refusal:
        exact_run(model)
    assert exact_run(f"{model} {str(refusal.value).partition('Add ')[2]}").skips_recompute(current=True)


def test_lag_is_recomputed_and_is_no_fault(tiny_moe):
    run = exact_run(f"@model.path={tiny_moe} ++tim.guard=stop")
    metrics = {"tim/differing_token_ratio": 0.5, "tim/abs_diff_max": 0.1, "tim/k3_on_policy": 0.0}
    assert not run.skips_recompute(current=False)
    run.end_step(metrics, 1)
    assert metrics["tim/recompute_skipped"] == 0 and run.skips_recompute(current=True)
    assert not run._tim.bypass
    with pytest.raises(TimError, match="Step 2: exact mode is not exact"):
        run.end_step(metrics, 2)
    run.skips_recompute(current=False)
    with pytest.raises(TimError, match="Step 3"):
        run.end_step(metrics | {"tim/k3_on_policy": 1e-15}, 3)
