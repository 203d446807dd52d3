"""`+tim=auto` on SGLang with its GPU defaults, and on vLLM's V2 model runner, which a GPU uses for dense models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engines import tiny_moe
from tests.engines.events import events
from tests.engines.stacks import GPU_LIKE_SGLANG, GPU_LIKE_VLLM, TRITON
from tests.engines.test_main_ppo import SMALL_K3
from tests.training import ACTOR, ROLLOUT, SMALL, diagnoses, train

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

STEPS = 3
SETTINGS = SMALL | {f"{ROLLOUT}.temperature": 0.7, f"{ROLLOUT}.top_p": 0.9, f"{ACTOR}.optim.lr": 2e-3}


def train_and_check(folder, *stacks):
    overrides = "+tim=auto", "++tim.diagnose.steps=2"
    run = train(folder, folder / "saved", *overrides, steps=STEPS, settings=SETTINGS, stacks=stacks, watchers=())
    assert max(run.metric("tim/k3")) < SMALL_K3
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.95
    assert run.metric("tim/guard/anomalies") == [0] * STEPS
    assert "fp32_lm_head: the output projection runs in float32" in run.log
    [diagnosis] = diagnoses(folder / "checkpoints")
    assert not diagnosis["findings"]
    assert diagnosis["location"]["layers"]
    for tag in ("weights", "kv_cache"):
        sleeps = [event for event in events(folder, "sleep") if event["tag"] == tag]
        assert len(sleeps) >= STEPS
        assert all(sleep["freed"] > 0.9 * sleep["held"] for sleep in sleeps)
    return run


def test_sglang_overlaps_frees_its_memory_and_replays_graphs(tmp_path):
    tiny_moe.write_model(tmp_path / "saved")
    run = train_and_check(tmp_path, GPU_LIKE_SGLANG)
    assert "replayed" in {event["kind"] for event in events(tmp_path, "forward")}
    assert max(run.metric("tim/rerouted_ratio")) < 0.1


def test_vllm_s_v2_runner_compiled_and_asleep(tmp_path):
    """It records no routes, and vLLM picks it by itself for this family."""
    tiny_moe.write_model(saved := tmp_path / "saved")
    moe = AutoConfig.from_pretrained(saved)
    shared = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    shared += "head_dim max_position_embeddings initializer_range eos_token_id"
    dense = AutoConfig.for_model("qwen3", **{name: getattr(moe, name) for name in shared.split()})
    AutoModelForCausalLM.from_config(dense, dtype=torch.bfloat16).save_pretrained(saved)
    train_and_check(tmp_path, GPU_LIKE_VLLM, TRITON)
    [start] = events(tmp_path, "start")
    assert start["v2"]
    assert start["inductor_compiles"] > 0
