import pytest
import torch

from tests.runs.expected import check_step
from tests.training import ACTOR, CHECKABLE, ROLLOUT, captures, diagnoses, train

pytestmark = pytest.mark.slow


def assert_guarded_and_quiet(run, allowed=()):
    alarms = [line for line in run.log.splitlines() if "found an anomaly" in line]
    assert [line for line in alarms if not any(text in line for text in allowed)] == []
    assert "cannot check" not in run.log
    assert all(metrics["tim/guard/sync_verified_ratio"] > 0 for metrics in run.steps.values())


def test_the_older_trainer_with_a_critic_opsm_and_the_kept_denominator(tmp_path, tiny_moe):
    before = {"tis": {"action": "mask", "lower": 0.7, "upper": 5}, "sequence_rejection": {"threshold": 0.02}}
    run = train(
        tmp_path,
        tiny_moe,
        "+tim=[icepop,opsm]",
        "++tim.corrections.tis.lower=0.7",
        "++tim.corrections.sequence_rejection.threshold=0.02",
        "++tim.corrections.opsm.delta=0.02",
        "++tim.denominator=kept",
        "++tim.capture.dir=captures",
        *CHECKABLE,
        "++tim.diagnose.steps=3",
        "trainer.use_v1=false",
        "trainer.critic_warmup=2",
        f"{ACTOR}.ppo_mini_batch_size=2",
        "algorithm.adv_estimator=gae",
        f"critic.model.path={tmp_path / 'model'}",
        "critic.strategy=fsdp2",
        "critic.ppo_micro_batch_size_per_gpu=4",
        steps=3,
    )
    assert_guarded_and_quiet(run)
    [live] = diagnoses(tmp_path / "captures")
    assert [(each["cause"], each["side"]) for each in live["findings"]] == [("precision", "engine")]
    assert run.steps[1]["tim/k3"] > 0  # measured while only the critic trains
    assert {record["step"] for record in captures(tmp_path / "captures")} == {1, 2, 3}
    assert [update["step"] for update in run.updates] == [2, 3]
    rewarded_but_dropped = 0
    for update in run.updates:
        weights = check_step(run, update["step"], before, {"opsm": {"delta": 0.02}}, mini_batches=2, kept=True)
        for row, row_weights in zip(update["rows"], weights, strict=True):
            # With gamma = lam = 1, every token's return is the reward, even where the rewarded token was dropped.
            torch.testing.assert_close(row["returns"], row["rm_scores"].sum().expand(len(row_weights)))
            rewarded_but_dropped += row["rm_scores"][-1] > 0 and row_weights[-1] == 0
    assert rewarded_but_dropped
    assert any(run.steps[step]["tim/opsm/dropped_token_ratio"] > 0 for step in (2, 3))


def test_colocated_async_under_bypass_with_interrupted_rollouts(tmp_path, tiny_moe):
    run = train(
        tmp_path,
        tiny_moe,
        "+tim=[bypass,opsm]",
        "++tim.corrections.opsm.delta=0.02",
        "++tim.capture.dir=captures",
        *CHECKABLE,
        f"{ACTOR}.ppo_mini_batch_size=2",
        "trainer.v1.trainer_mode=colocate_async",
        "algorithm.use_kl_in_reward=true",
        "data.max_response_length=48",
        f"{ROLLOUT}.agent.default_agent_loop=staggered",
        f"{ROLLOUT}.max_num_seqs=2",
        steps=5,
    )
    assert_guarded_and_quiet(run)
    assert "actor/entropy" not in run.steps[1]  # logged by the recompute
    for update in run.updates:
        check_step(run, update["step"], during={"opsm": {"delta": 0.02}}, mini_batches=2, bypass=True)
    assert any(metrics["tim/opsm/dropped_token_ratio"] > 0 for metrics in run.steps.values())
    interrupted = [metrics for metrics in run.steps.values() if metrics["tim/partial_ratio"] > 0]
    assert interrupted
    for metrics in interrupted:
        # veRL also counts a version under which a request was aborted before its first token.
        assert 1 <= metrics["tim/partial_span_max"] <= metrics["training/off_policy/trajectory_spans/max"] - 1
        assert metrics["tim/passthrough_checked_ratio"] == 1
    records = captures(tmp_path / "captures")
    assert all(record["trainer_log_probs"][-1] < 0 for record in records)
    # Bypass measures and captures only the first mini-batch, which has an interrupted row in most runs but not all.
    for step, metrics in run.steps.items():
        own = (record["weight_versions"] for record in records if record["step"] == step)
        versions = [version for row in own for version in row if version is not None]
        assert metrics["tim/on_policy_token_ratio"] == pytest.approx(versions.count(step - 1) / len(versions))


def test_separate_async_pools_the_updates_of_a_step(tmp_path, tiny_moe):
    run = train(
        tmp_path,
        tiny_moe,
        "+tim=[tis,m2po]",
        "++tim.corrections.m2po.threshold=0.01",
        *CHECKABLE,
        "trainer.v1.trainer_mode=separate_async",
        "trainer.v1.separate_async.parameter_sync_step=2",
        f"{ACTOR}.ppo_mini_batch_size=2",
        f"{ROLLOUT}.nnodes=1",
        f"{ROLLOUT}.checkpoint_engine.backend=tim",
        steps=3,
        watchers=("spy", "broken_sync"),
        env={"LOST_SYNCS": "1"},
    )
    assert run.metric("tim/guard/repairs") == [0, 1, 0]
    assert_guarded_and_quiet(run, allowed=["A correction discards"])  # under lag, so tight a threshold may drop most
    assert "2 rollout servers" in run.log
    assert [update["step"] for update in run.updates] == [1, 1, 2, 2, 3, 3]
    for step in run.steps:
        check_step(run, step, {"tis": {}, "m2po": {"threshold": 0.01}})
    assert all(metrics["tim/m2po/dropped_token_ratio"] > 0 for metrics in run.steps.values())
    assert max(metrics["training/off_policy/trajectory_staleness/max"] for metrics in run.steps.values()) > 0
