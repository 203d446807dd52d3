"""`main_ppo +tim@tim=exact` on veRL's own vLLM and SGLang servers: no log-prob differs while the weights change."""

import pytest

from examples.calculator import model as calculator
from examples.calculator import train as calculator_train
from tests.engines import tiny_moe
from tests.engines.events import events
from tests.engines.stacks import ENGINES, GPU_LIKE_SGLANG, GPU_LIKE_VLLM, SGLANG, TWO_CORES, VLLM
from tests.engines.test_agents import write_eager_model
from tests.engines.test_gpu_like import PRETRAINED, TEMPLATE
from tests.training import ACTOR, ROLLOUT, SMALL, captures, main_ppo, train
from tim_plugin.cli import demo, demo_task

pytestmark = pytest.mark.slow

EXACT = "+tim@tim=exact"
# The entropy bonus moves the weights at every step, whatever its rewards.
LEARNING = SMALL | {f"{ROLLOUT}.temperature": 0.7, f"{ACTOR}.entropy_coeff": 0.01, f"{ACTOR}.optim.lr": 2e-3}
SETS = (f"{ROLLOUT}.top_k=6", f"{ROLLOUT}.top_p=0.9", "++tim.sampling_replay=kept_set")
TWO_RANKS = ("trainer.n_gpus_per_node=2", f"{ROLLOUT}.tensor_model_parallel_size=2")
LORA = ("actor_rollout_ref.model.lora_rank=8", "actor_rollout_ref.model.target_modules=[q_proj,v_proj,o_proj]")
ASYNC = "trainer.v1.trainer_mode=colocate_async"
GPU_LIKE = {"vllm": [GPU_LIKE_VLLM], "sglang": [GPU_LIKE_SGLANG]}
each_engine = pytest.mark.parametrize("engine", GPU_LIKE)


def assert_exact(run, engine):
    assert f"exact: bfloat16 in {engine}".lower() in run.log.lower()
    assert "exact: self-test passed" in run.log
    assert "exact mode is not exact" not in run.log
    assert "found an anomaly" not in run.log
    assert all(norm > 0 for norm in run.metric("actor/grad_norm"))


def assert_on_policy_and_exact(run, engine):
    assert_exact(run, engine)
    assert set(run.metric("tim/differing_token_ratio")) == {0}
    assert set(run.metric("tim/recompute_skipped")) == {1}


def train_tiny(folder, stacks, *overrides, **options):
    """Its vocabulary has ids that the tokenizer lacks, as Qwen's has."""
    tiny_moe.write_model(model := folder / "saved", vocab_size=tiny_moe.VOCABULARY + 16, moe_intermediate_size=64)
    return train(folder, model, EXACT, *overrides, steps=3, settings=LEARNING, stacks=stacks, watchers=[], **options)


@each_engine
def test_two_ranks_on_both_sides_with_kept_sets_sleep_and_replayed_graphs(tmp_path, engine):
    experts = f"{ROLLOUT}.expert_parallel_size={2 if engine == 'vllm' else 1}"
    run = train_tiny(tmp_path, [*GPU_LIKE[engine], TWO_CORES], *SETS, *TWO_RANKS, experts)
    assert_on_policy_and_exact(run, engine)
    assert set(run.metric("tim/guard/sync_verified_ratio")) == {1}
    assert {event["kind"] for event in events(tmp_path, "forward")} == {"eager", "replayed"}
    assert events(tmp_path, "sleep")


@pytest.mark.sweep
@pytest.mark.parametrize("load_format", ["dummy", "safetensors"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_unmerged_adapter(tmp_path, engine, load_format):
    run = train_tiny(
        tmp_path, [*GPU_LIKE[engine], TWO_CORES], *LORA, *TWO_RANKS, f"{ROLLOUT}.load_format={load_format}"
    )
    assert_on_policy_and_exact(run, engine)


@pytest.mark.sweep
@pytest.mark.parametrize("version", ["vllm-0.36.0", "sglang-0.5.19"])
def test_the_newest_engines_that_verl_starts(tmp_path, version):
    run = train_tiny(tmp_path, [ENGINES[version]], "++tim.fp32_lm_head=true", "++tim.diagnose.steps=[2]")
    assert_on_policy_and_exact(run, version.partition("-")[0])


@pytest.mark.sweep
@each_engine
def test_a_lost_sync_is_repaired_before_it_costs_a_bit(tmp_path, engine):
    tiny_moe.write_model(model := tmp_path / "saved")
    options = {"settings": LEARNING, "stacks": GPU_LIKE[engine], "watchers": ["broken_sync"], "steps": 3}
    run = train(tmp_path, model, EXACT, env={"LOST_SYNCS": "1"}, **options)
    assert run.metric("tim/guard/repairs") == [0, 1, 0]
    assert set(run.metric("tim/differing_token_ratio")) == {0}


@pytest.mark.sweep
@pytest.mark.parametrize(("engine", "stack"), [("vllm", VLLM), ("sglang", SGLANG)])
def test_an_agent_of_several_turns(tmp_path, engine, stack):
    calculator.write_model(tmp_path / "calculator")
    write_eager_model(tmp_path / "calculator", tmp_path / "model")
    calculator.write_dataset(tmp_path / "data.parquet", 12)
    settings = calculator_train.settings(tmp_path, 3) | {
        "++tim.capture.sequences": 999,
        "data.train_batch_size": 4,
        f"{ACTOR}.ppo_mini_batch_size": 4,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 8,
        f"{ACTOR}.entropy_coeff": 0.01,
    }
    run = main_ppo(tmp_path, settings, "+tim=[exact,agent]", stacks=[stack], watchers=())
    assert_on_policy_and_exact(run, engine)
    assert any(len(record["turns"]) > 1 for record in captures(tmp_path / "captures"))


def train_pretrained(folder, stacks, *overrides, steps=10):
    demo_task.write_pretrained(PRETRAINED, folder / "model")
    (folder / "model" / "chat_template.jinja").write_text(TEMPLATE)
    demo_task.write_dataset(folder / "data.parquet", 64)
    settings = demo.verl_settings(folder, steps) | LEARNING | {f"{ACTOR}.optim.lr": 3e-5}
    settings[f"{ACTOR}.ppo_micro_batch_size_per_gpu"] = 16
    sizes = (
        f"{ROLLOUT}.max_model_len=256",
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=128",
        f"++{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={256 << 20}",
    )
    return main_ppo(folder, settings, *sizes, *overrides, stacks=stacks, watchers=["bf16_products"])


@pytest.mark.sweep
@each_engine
def test_smollm2_for_ten_steps(tmp_path, engine):
    run = train_pretrained(tmp_path, GPU_LIKE[engine], EXACT)
    assert_on_policy_and_exact(run, engine)
    assert set(run.metric("tim/guard/sync_verified_ratio")) == {1}


@pytest.mark.sweep
@pytest.mark.parametrize("stack", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_smollm2_differs_on_the_stock_model(tmp_path, stack):
    [share] = train_pretrained(tmp_path, [stack], "+tim@tim=monitor", steps=1).metric("tim/differing_token_ratio")
    print(f"{share:.1%} differ")
    assert share > 0.5


@pytest.mark.sweep
def test_smollm2_on_three_ranks(tmp_path):
    """It has nine heads. On two cores, veRL's first sync to three ranks of SGLang fails without the plugin too."""
    ranks = ("trainer.n_gpus_per_node=3", f"{ROLLOUT}.tensor_model_parallel_size=3", f"{ROLLOUT}.n=3")
    run = train_pretrained(tmp_path, [VLLM], EXACT, *ranks, f"{ACTOR}.ppo_micro_batch_size_per_gpu=4", steps=2)
    assert_on_policy_and_exact(run, "vllm")
    assert set(run.metric("tim/guard/sync_verified_ratio")) == {1}


@pytest.mark.sweep
@each_engine
def test_under_lag_the_tokens_of_the_current_weights_are_exact(tmp_path, engine):
    run = train_pretrained(tmp_path, GPU_LIKE[engine], EXACT, ASYNC, steps=4)
    assert_exact(run, engine)
    checked = [metrics["tim/k3_on_policy"] for metrics in run.steps.values() if "tim/k3_on_policy" in metrics]
    assert set(checked) == {0}
    assert max(run.metric("tim/k3")) > 0, "no token lagged"
