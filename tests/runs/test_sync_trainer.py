"""TIS with rejection in veRL's default trainer. These are the runs that `make test` makes."""

import math
import socket

import pytest
import torch

from tests.runs.expected import check_step, distance
from tests.training import ACTOR, CHECKABLE, REPEATABLE, captures, train

CORRECTIONS = {"tis": {"upper": 1.2}, "sequence_rejection": {"threshold": 0.02}}
RECIPE = (
    "+tim=tis-srs-k3-corr-ratio",
    "++tim.corrections.tis.upper=1.2",
    "++tim.corrections.sequence_rejection.threshold=0.02",
    *CHECKABLE,
    *REPEATABLE,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_moe):
    capture = ("++tim.capture.dir=captures", "++tim.capture.sequences=5")
    return train(tmp_path_factory.mktemp("sync"), tiny_moe, *RECIPE, *capture, "trainer.save_freq=1")


def test_each_update_equals_one_computed_independently(run):
    assert len(run.updates) == 2
    for update in run.updates:
        check_step(run, update["step"], before=CORRECTIONS)
        metrics = run.steps[update["step"]]
        assert 0 < metrics["tim/rejected_sequence_ratio"] < 1 and metrics["tim/is_clip_ratio"] > 0


def test_the_same_check_fails_without_the_corrections(run):
    with pytest.raises(AssertionError, match="another update"):
        check_step(run, 1, before={"sequence_rejection": CORRECTIONS["sequence_rejection"]})


def test_every_metric_reaches_verls_logger_at_every_step(run):
    names = """k1 k2 k3 abs_diff_mean abs_diff_max differing_token_ratio non_finite_ratio is_clip_ratio is_nan_ratio ess
        dropped_token_ratio rejected_sequence_ratio ppo_k1 ppo_k3 k3_on_policy partial_ratio partial_span_max"""
    for metrics in run.steps.values():
        assert all(math.isfinite(metrics[f"tim/{name}"]) for name in names.split())
        assert metrics["tim/k3"] == metrics["tim/k3_on_policy"] == pytest.approx(metrics["rollout_corr/k3_kl"], 1e-4)
        assert (metrics["tim/passthrough_checked_ratio"], metrics["tim/partial_ratio"]) == (1, 0)


def test_the_guard_accepts_a_rollout_that_is_quantised_on_purpose(run):
    assert "found an anomaly" not in run.log and "cannot check" not in run.log
    assert all(metrics["tim/guard/sync_verified_ratio"] == 1 for metrics in run.steps.values())


def test_start_up_says_once_what_is_on(run):
    assert run.log.count("same version on 1 training worker, 1 agent-loop worker, 1 rollout server") == 1
    for section in ("| loss    | each token's term is multiplied by a weight from", "| trainer |"):  # planned, and on
        assert run.log.count(f"{section} tis(level=token, action=clip, lower=None, upper=1.2)") == 1
    assert f"{socket.gethostname()}:{run.folder / 'captures'}" in run.log


def test_captures_hold_the_trained_batch(run):
    records = captures(run.folder / "captures")
    assert [record["step"] for record in records] == [1] * 5 + [2] * 5
    for record in records:
        start = record["turns"][0]
        row = next(
            row
            for row in run.updates[record["step"] - 1]["rows"]
            if torch.cat([row["prompts"], row["responses"]]).tolist() == record["token_ids"]
        )
        assert record["rollout_log_probs"][start:] == row["rollout_log_probs"].tolist()
        assert record["trainer_log_probs"][start:] == pytest.approx(row["old_log_probs"].tolist(), abs=1e-5)
        assert set(record["weight_versions"][start:]) == {record["trainer_version"]} == {record["step"] - 1}


def test_two_ranks_and_another_micro_batch_size_give_the_same_update_and_metrics(run, tmp_path, tiny_moe):
    other = train(tmp_path, tiny_moe, *RECIPE, "trainer.n_gpus_per_node=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1")
    assert "same version on 2 training workers" in other.log
    assert distance(run.updates[0], other.updates[0]["after"]) < 1e-4
    ours = [name for name in other.steps[1] if name.startswith("tim/") and not name.endswith("/seconds")]
    assert {n: other.steps[1][n] for n in ours} == pytest.approx({n: run.steps[1][n] for n in ours}, rel=1e-4, abs=1e-6)
    check_step(other, 2, before=CORRECTIONS)


def test_a_resumed_run_repeats_the_step_and_keeps_the_earlier_captures(run, tmp_path, tiny_moe):
    folder = run.folder / "captures"
    earlier = {path: path.read_bytes() for path in folder.glob("*.jsonl")}
    resume = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.folder}/checkpoints/global_step_1")
    resumed = train(tmp_path, tiny_moe, *RECIPE, *resume, f"++tim.capture.dir={folder}")
    assert list(resumed.steps) == [2]
    assert resumed.steps[2]["tim/on_policy_token_ratio"] == 1
    assert distance(run.updates[1], resumed.updates[0]["after"]) == 0
    assert {path: path.read_bytes() for path in earlier} == earlier
    assert len(list(folder.glob("step-0000002-*"))) == 2
