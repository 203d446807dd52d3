"""`tim demo`, and a run with vLLM, on each version of veRL."""

import json
import sys
from pathlib import Path
from statistics import fmean

import pytest

from tests.engines import tiny_moe
from tests.engines.stacks import VLLM
from tests.engines.test_main_ppo import SMALL_K3
from tests.engines.trainer_stacks import MEGATRON
from tests.launcher import environment, launch
from tests.runs.versions import VERL
from tests.training import ACTOR, captures, train

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
STEPS = 15


@pytest.mark.parametrize("verl", VERL)
def test_the_demo_trains_with_every_feature(tmp_path, verl):
    out, tim = tmp_path / "demo", Path(sys.executable).with_name("tim")
    command = [tim, "demo", "--out", out, "--steps", STEPS, "++tim.guard=stop"]
    printed = launch(command, tmp_path, environment(tmp_path, VERL[verl]))
    assert f"is on, in veRL {verl.replace('main', '0.10.0.dev')};" in printed
    assert "not among the tested" not in printed and "fp32_lm_head: the output projection" in printed

    steps = [json.loads(line)["data"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    rewards = [metrics["critic/score/mean"] for metrics in steps]
    assert len(steps) == STEPS and fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.2
    for metrics in steps:
        assert 0 < metrics["tim/k3"] < 0.01 and metrics["tim/ppo_k3"] < 1e-6
        assert 0.9 < metrics["tim/ess"] < 1  # TIS weighs the tokens unequally
        assert metrics["tim/passthrough_checked_ratio"] == metrics["tim/on_policy_token_ratio"] == 1
        assert metrics["tim/guard/sync_verified_ratio"] == 1
        assert metrics["tim/rerouted_ratio"] < 0.3
    assert any(metrics["tim/rerouted_ratio"] > 0 for metrics in steps)
    assert all("routes" in record for record in captures(out / "captures"))


def check_engine_run(run):
    for metrics in run.steps.values():
        assert 0 < metrics["tim/k3"] < SMALL_K3 and metrics["tim/rerouted_ratio"] < 0.3
        assert metrics["tim/guard/sync_verified_ratio"] > 0.95
    assert list(run.steps) == [1, 2]


def engine_run(folder, *stacks, guard="stop", watchers=(), **options):
    tiny_moe.write_model(folder / "saved")
    overrides = ("+tim=moe", f"++tim.guard={guard}", f"{ACTOR}.optim.lr=2e-3")
    return train(folder, folder / "saved", *overrides, stacks=stacks, watchers=watchers, **options)


@pytest.mark.parametrize("verl", ["0.9.0", "0.9.1", "main"])
def test_vllm_and_megatron(tmp_path, verl):
    check_engine_run(engine_run(tmp_path, VERL[verl], VLLM, MEGATRON))


@pytest.mark.parametrize("verl", ["0.8.0", "0.9.1"])
def test_vllm_and_fsdp(tmp_path, verl):
    """From a program that starts Ray without the variable that turns the float32 head on in vLLM."""
    watchers = ("split_experts",) if verl == "0.8.0" else ()
    options = {"main": "tests.runs.composing_main", "env": {"OWN_RAY": "1"}, "watchers": watchers}
    check_engine_run(engine_run(tmp_path, VERL[verl], VLLM, **options))


def test_the_guard_finds_the_packed_experts_that_verl_0_8_sends_and_vllm_skips(tmp_path):
    run = engine_run(tmp_path, VERL["0.8.0"], VLLM, guard="warn")
    assert "version 0, engine 0 holds values that differ from those sent in model.layers.0.mlp.experts.0." in run.log
    assert run.metric("tim/k3")[0] > 10 * SMALL_K3
