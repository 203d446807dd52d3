"""Matched quantisation and float16 in real runs on the built-in engine."""

from statistics import fmean

import pytest

from tests.engines import tiny_moe as tiny_moe_of_engines
from tests.engines.trainer_stacks import MEGATRON
from tests.training import ACTOR, ROLLOUT, train

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def test_auto_matches_block_fp8_in_the_policy_and_its_reference(tmp_path, tiny_moe):
    run = train(tmp_path, tiny_moe, "+tim=auto", f"{ROLLOUT}.quantization=fp8_block", f"{ACTOR}.use_kl_loss=true")
    print(f"k3: {run.metric('tim/k3')}")
    assert "match_quantization: FP8 weights in blocks" in run.log
    assert max(run.metric("tim/k3")) < 1e-3 and run.steps[1]["actor/kl_loss"] < 1e-6
    assert run.metric("actor/grad_norm")[0] > 0 and "A weight sync did not land" not in run.log


def test_megatron_matches_int4_and_replays_the_built_in_engine_s_sets(tmp_path):
    tiny_moe_of_engines.write_model(saved := tmp_path / "saved")
    overrides = "+tim=auto", f"{ROLLOUT}.quantization=int4_group", f"{ROLLOUT}.top_p=0.8", f"{ACTOR}.use_kl_loss=true"
    run = train(tmp_path, saved, *overrides, stacks=[MEGATRON], watchers=())
    print(f"k3: {run.metric('tim/k3')}")
    assert "match_quantization: INT4 weights in groups" in run.log
    assert max(run.metric("tim/k3")) < 1e-3 and run.steps[1]["actor/kl_loss"] < 1e-3
    assert run.metric("actor/grad_norm")[0] > 0


def test_float16_trains_with_a_scaled_loss(tmp_path, tiny_moe):
    run = train(tmp_path, tiny_moe, "+tim=[moe,fp16]", f"{ACTOR}.use_kl_loss=true", steps=12, settings={}, watchers=())
    rewards = run.metric("critic/score/mean")
    print(f"k3: {run.metric('tim/k3')}, rewards: {rewards}, norms: {run.metric('actor/grad_norm')}")
    assert "with loss scaling" in run.log and max(run.metric("tim/abs_diff_max")) < 5e-3
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.1
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.95
