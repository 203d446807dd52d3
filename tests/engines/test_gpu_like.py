"""`main_ppo` on vLLM as veRL starts it on a GPU: compiled, asleep while the trainer runs, and replaying graphs."""

import math
from statistics import fmean

import pytest

from tests.engines.events import events
from tests.engines.stacks import GPU_LIKE_VLLM
from tests.training import ACTOR, ROLLOUT, SMALL, main_ppo
from tim_plugin.cli import demo, demo_task

pytestmark = pytest.mark.slow

PRETRAINED, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2
# bf16 gives about 1e-3 on this model.
HEALTHY_K3 = 0.01
# The model's own adds a system message, which would triple the tokens.
TEMPLATE = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"


def train_pretrained(folder, *overrides, steps=STEPS):
    """In bf16 on both sides, as veRL does by default."""
    demo_task.write_pretrained(PRETRAINED, folder / "model")
    (folder / "model" / "chat_template.jinja").write_text(TEMPLATE)
    demo_task.write_dataset(folder / "data.parquet", 16)
    settings = {
        **demo.verl_settings(folder, steps),
        **SMALL,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 16,
        f"{ACTOR}.optim.lr": 3e-5,
        f"{ACTOR}.entropy_coeff": 0.01,  # so that every step moves the weights, whatever its rewards
    }
    sizes = (
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=128",
        f"++{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={256 << 20}",
    )
    return main_ppo(folder, settings, *overrides, *sizes, stacks=[GPU_LIKE_VLLM], watchers=["bf16_products"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_pretrained(tmp_path_factory.mktemp("gpu_like"), "+tim@tim=auto")


def test_every_step_trains(run):
    norms = run.metric("actor/grad_norm")
    assert len(norms) == STEPS
    assert all(0 < norm < math.inf for norm in norms)


def test_the_engine_holds_the_trainer_s_weights_and_there_is_no_alarm(run):
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.99
    assert all(0 < k3 < HEALTHY_K3 for k3 in run.metric("tim/k3"))
    assert run.metric("tim/guard/anomalies") == [0] * STEPS
    assert run.metric("tim/guard/errors") == [0] * STEPS


def test_auto_keeps_the_float32_head_on(run):
    assert "fp32_lm_head: the output projection runs in float32" in run.log


def test_prompts_run_compiled_and_decoding_replays_graphs(run):
    [start] = events(run.folder, "start")
    kinds = [event["kind"] for event in events(run.folder, "forward")]
    assert start["inductor_compiles"] > 0
    assert set(kinds) == {"compiled", "replayed"}
    assert kinds.count("replayed") >= STEPS


@pytest.mark.parametrize("tag", ["weights", "kv_cache"])
def test_each_sleep_frees_the_memory_and_keeps_no_copy(run, tag):
    sleeps = [event for event in events(run.folder, "sleep") if event["tag"] == tag]
    assert len(sleeps) > STEPS
    for sleep in sleeps:
        assert sleep["freed"] > max(0.99 * sleep["held"], 250e6)
        assert not sleep["offloaded"]


@pytest.mark.sweep
@pytest.mark.parametrize("told_not_to", [False, True])
def test_dense_removes_the_bias_of_top_p_unless_told_not_to(tmp_path, told_not_to):
    """k1 is the mean of -d. The bias adds -log of the kept mass to it, which is about 0.04."""
    sampling = f"{ROLLOUT}.top_p=0.95", f"{ROLLOUT}.temperature=0.9", "data.max_response_length=24"
    run = train_pretrained(tmp_path, "+tim=dense", *sampling, *["++tim.sampling_replay=false"] * told_not_to, steps=2)
    k1 = fmean(run.metric("tim/k1"))
    if told_not_to:
        assert k1 > 0.02
    else:
        assert abs(k1) < 0.01
        assert run.metric("tim/guard/anomalies") == [0, 0]
