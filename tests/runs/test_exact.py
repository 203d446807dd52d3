"""`+tim=exact` in one real run: two ranks, a packed batch, gradient checkpointing, two mini-batches, two stages."""

from statistics import fmean

import pytest

from tests.training import ACTOR, ROLLOUT, captures, train

pytestmark = pytest.mark.slow
# After these steps, the engine flips the last bit of one log-prob in each rollout.
STEPS = 50


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_moe):
    folder = tmp_path_factory.mktemp("exact")
    return train(
        folder,
        tiny_moe,
        "+tim=exact",
        f"++tim.capture.dir={folder / 'captures'}",
        f"{ROLLOUT}.temperature=0.9",
        f"{ROLLOUT}.pipeline_model_parallel_size=2",
        f"{ROLLOUT}.n=8",
        f"{ACTOR}.ppo_mini_batch_size=2",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=8",
        "actor_rollout_ref.model.use_remove_padding=true",
        "actor_rollout_ref.model.enable_gradient_checkpointing=true",
        "trainer.n_gpus_per_node=2",
        f"trainer.save_freq={STEPS}",
        f"{ACTOR}.checkpoint.save_contents=[hf_model]",
        steps=STEPS + 2,
        env={"SPY_FLIP_BIT_FROM": str(STEPS), "SPY_NO_UPDATES": "1"},
    )


def test_no_token_differs_and_the_reward_rises(run):
    steps = [run.steps[step] for step in range(1, STEPS + 1)]
    assert [metrics["tim/differing_token_ratio"] for metrics in steps] == [0] * STEPS
    rewards = [metrics["critic/score/mean"] for metrics in steps]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.3
    assert "exact: self-test passed" in run.log


def test_the_recompute_is_skipped_and_the_first_mini_batch_checked(run):
    for step in range(1, STEPS + 1):
        assert run.steps[step]["tim/recompute_skipped"] == 1 and "actor/entropy" not in run.steps[step]
    assert run.steps[1]["tim/ppo_k3"] > 0  # the second mini-batch does differ, by right
    records = [record for record in captures(run.folder / "captures") if record["step"] <= STEPS]
    assert len(records) == STEPS * 16
    assert all(record["trainer_log_probs"] == record["rollout_log_probs"] for record in records)


def test_one_differing_bit_is_reported_and_brings_the_recompute_back(run):
    flipped, after = run.steps[STEPS + 1], run.steps[STEPS + 2]
    assert flipped["tim/recompute_skipped"] == 1
    assert flipped["tim/differing_token_ratio"] > 0 and flipped["tim/abs_diff_max"] < 1e-6
    assert f"Step {STEPS + 1}: exact mode is not exact" in run.log and f"Step {STEPS}: exact" not in run.log
    assert after["tim/recompute_skipped"] == 0 and "actor/entropy" in after
    assert 0 < after["tim/differing_token_ratio"] < 0.5  # in the recompute too, only the flipped ones


def test_the_checkpoint_is_a_stock_model(run):
    folder = run.folder / "checkpoints" / f"global_step_{STEPS}" / "actor" / "huggingface"
    assert "tim_" not in (folder / "config.json").read_text() and list(folder.glob("*.safetensors"))


def test_the_older_trainer_skips_the_recompute_until_a_bit_differs(tmp_path, tiny_moe):
    variables = {"SPY_FLIP_BIT_FROM": "1", "SPY_NO_UPDATES": "1"}
    run = train(tmp_path, tiny_moe, "+tim=[exact,tis]", "trainer.use_v1=false", steps=3, env=variables)
    steps = [run.steps[step] for step in (1, 2, 3)]
    assert [(each["tim/recompute_skipped"], "actor/entropy" in each) for each in steps] == [
        (1, False),
        (1, False),
        (0, True),
    ]
    assert [each["tim/differing_token_ratio"] > 0 for each in steps] == [False, True, True]
