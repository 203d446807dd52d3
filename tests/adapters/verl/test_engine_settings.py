"""What start-up derives for each version of vLLM and SGLang, and what it still refuses."""

import pickle

import pytest
from omegaconf import OmegaConf, open_dict

from tests.adapters.verl.configs import composed
from tim_adapters.verl.launch import prepare
from tim_plugin import TimError

DENSE, MOE = "tim.fp32_lm_head=true", "tim.fp32_lm_head=true tim.routing_replay=true"
MTP, APART = "@model.mtp.enable=true @model.mtp.enable_rollout=true", "@rollout.disaggregation.enabled=true"


@pytest.fixture(scope="module")
def defaults():
    """Composing takes a second, and so is done once."""
    return pickle.dumps(composed())


@pytest.fixture
def start(defaults, tmp_path, monkeypatch):
    """Runs start-up beside an installed engine. `%` stands for the engine's own options."""

    def start(engine, overrides):
        name, version = engine.split("-")
        (info := tmp_path / f"{engine}.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        text = f"@rollout.name={name} {overrides}".replace("%", f"@rollout.engine_kwargs.{name}.")
        with open_dict(config := pickle.loads(defaults)):
            config.merge_with_dotlist(text.replace("@", "actor_rollout_ref.").split())
        prepare(config)
        return config

    return start


@pytest.mark.parametrize(
    ("engine", "overrides"),
    [
        ("vllm-0.24.0", "@model.lora_rank=8"),
        ("vllm-0.24.0", MTP),
        ("vllm-0.24.0", "%speculative_config.method=ngram @rollout.enable_prefix_caching=false"),
        ("vllm-0.35.0rc1", APART),
        ("sglang-0.5.12", f"@model.lora_rank=8 {APART}"),
        ("sglang-0.5.15", MTP),
    ],
)
def test_all_three_switches_start(start, engine, overrides):
    config = start(engine, f"{MOE} tim.sampling_replay=true {overrides}")
    assert config.actor_rollout_ref.rollout.enable_rollout_routing_replay
    assert config.ray_kwargs.ray_init.runtime_env.env_vars[f"TIM_{engine.split('-')[0].upper()}"] == "1"


@pytest.mark.parametrize(
    ("engine", "overrides", "reason"),
    [
        ("vllm-0.18.0", "", "before 0.22"),
        ("vllm-0.34.0", APART, "before 0.35, which records no routes"),
        ("vllm-0.24.0", "%kv_transfer_config.kv_connector=OffloadingConnector", "a KV connector"),
        ("vllm-0.31.0", "@rollout.enable_prefix_caching=false", "keeps routes in that cache"),
        ("vllm-0.35.0", "%decode_context_parallel_size=2", "decode_context_parallel_size=2"),
        ("vllm-0.36.0", f"{MTP} %speculative_config.enable_adaptive_verification=true", "adaptive verification"),
        ("sglang-0.5.14", MTP, "the draft model's routes take the place of the policy's"),
        ("sglang-1.0.1", "%speculative_algorithm=NGRAM", "NGRAM, under which SGLang does not keep the routes"),
        ("sglang-1.0.1", f"{MTP} @model.mtp.speculative_eagle_topk=4", "a tree of drafts"),
        ("sglang-1.0.1", "%moe_runner_backend=flashinfer_trtllm", "routes by itself and records nothing"),
    ],
)
def test_only_routes_are_refused_and_the_reason_is_named(start, engine, overrides, reason):
    with pytest.raises(TimError, match=f"routing_replay does not work with .*{reason}"):
        start(engine, f"{MOE} {overrides}")
    start(engine, f"{DENSE} tim.sampling_replay=true {overrides}")


@pytest.mark.parametrize(
    ("overrides", "kernel"),
    [
        (MOE, "triton"),
        (f"{MOE} %moe_runner_backend=deep_gemm", "deep_gemm"),
        (f"{MOE} %moe_a2a_backend=deepep", None),
        (DENSE, None),
    ],
)
def test_sglang_gets_a_kernel_that_records_unless_the_launch_has_one(start, overrides, kernel):
    config = start("sglang-0.5.12", overrides)
    assert OmegaConf.select(config, "actor_rollout_ref.rollout.engine_kwargs.sglang.moe_runner_backend") == kernel


def test_a_guard_that_must_stop_is_refused_where_sglang_loads_no_plugins(start):
    with pytest.raises(TimError, match="loads no plugins"):
        start("sglang-0.5.8", f"{DENSE} tim.guard=stop")


@pytest.mark.parametrize("engine", ["vllm-0.8.4", "sglang-0.5.7"])
def test_an_engine_that_no_supported_verl_allows_is_refused(start, engine):
    with pytest.raises(TimError, match="no supported veRL runs on a version before"):
        start(engine, "tim.guard=warn")


@pytest.mark.parametrize("engine", ["vllm-0.12.0", "sglang-0.5.8", "vllm-0.1.dev1+g1234567"])
def test_the_engines_of_the_oldest_verl_and_an_untagged_build_start(start, engine):
    assert start(engine, DENSE).tim.fp32_lm_head
