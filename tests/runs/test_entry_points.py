"""Real runs through programs other than `main_ppo`."""

import json
import sys
import sysconfig

import pytest

from tests.runs.expected import check_step
from tests.runs.versions import DAPO, VERL
from tests.training import ACTOR, CHECKABLE, PROMPTS, ROLLOUT, diagnoses, train

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
# These programs look for veRL's config under the working directory.
SEARCH_PATH = "hydra.searchpath=[pkg://verl.trainer.config]"
SEPARATE = (
    SEARCH_PATH,
    "actor_rollout_ref.hybrid_engine=false",
    "rollout.n_gpus_per_node=1",
    f"{ROLLOUT}.checkpoint_engine.backend=tim",
    "algorithm.rollout_correction.bypass_mode=false",
    f"{ACTOR}.optim.lr=5e-3",  # so that tokens from older weights stand out
    "+tim=auto",
    "++tim.guard=stop",
    "++tim.diagnose.steps=[1,2]",
)


def check_aligned(run, steps):
    assert all(f"auto    | {feature}" in run.log for feature in ("routing_replay     | on", "fp32_lm_head       | on"))
    for metrics in steps:
        assert metrics["tim/passthrough_checked_ratio"] == metrics["tim/guard/sync_verified_ratio"] == 1
        assert metrics["tim/ess"] < 1 and "tim/rerouted_ratio" in metrics
    live = diagnoses(run.folder / "checkpoints")
    assert [each["step"] for each in live] == [1, 2] and not any(each["findings"] for each in live)
    # What is called on-policy has next to no mismatch, and the rest has much.
    assert steps[0]["tim/on_policy_token_ratio"] == 1
    assert all(metrics.get("tim/k3_on_policy", 0) < 1e-3 for metrics in steps)
    stale = [metrics for metrics in steps if metrics["tim/on_policy_token_ratio"] < 0.75]
    assert stale and all(metrics["tim/k3"] > 2e-3 for metrics in stale)


@pytest.mark.parametrize("verl", ["0.9.1"])
def test_dapo(tmp_path, tiny_moe, verl):
    filters = ("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=seq_reward")
    manager = "reward.reward_manager.name=naive"
    options = {"main": "dapo.main_dapo", "stacks": (VERL[verl], DAPO), "prompts": 256}
    run = train(tmp_path, tiny_moe, SEARCH_PATH, "+tim=icepop", manager, *filters, *CHECKABLE, **options)
    assert max(run.metric("train/num_gen_batches")) > 1
    assert run.metric("tim/on_policy_token_ratio") == [1, 1]
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0
    for step in (1, 2):
        check_step(run, step, {"tis": {"action": "mask", "lower": 0.5, "upper": 5}})


@pytest.mark.parametrize("verl", ["0.8.0", "0.9.1"])
def test_one_step_off(tmp_path, tiny_moe, verl):
    options = {"main": "verl.experimental.one_step_off_policy.main_ppo", "stacks": (VERL[verl],), "watchers": ()}
    run = train(tmp_path, tiny_moe, *SEPARATE, steps=3, **options)
    check_aligned(run, list(run.steps.values()))
    assert run.metric("tim/on_policy_token_ratio") == [1, 0, 0]


@pytest.mark.parametrize("verl", ["0.8.0", "0.9.1"])
def test_fully_async(tmp_path, tiny_moe, verl):
    settings = (
        "data.train_batch_size=0",
        "async_training.trigger_parameter_sync_step=2",
        "async_training.staleness_threshold=0.5",
        f"rollout.total_rollout_steps={3 * 2 * PROMPTS}",
    )
    main = "verl.experimental.fully_async_policy.fully_async_main"
    run = train(tmp_path, tiny_moe, *SEPARATE, *settings, main=main, stacks=(VERL[verl],), watchers=())
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    steps = {row["step"]: row["data"] for row in rows if "tim/k3" in row["data"]}
    assert list(steps) == [1, 2, 3]
    check_aligned(run, list(steps.values()))


@pytest.mark.parametrize("verl", ["0.8.0", "0.9.1"])
def test_compose_with_a_ray_of_its_own(tmp_path, tiny_moe, verl):
    options = {"main": "tests.runs.composing_main", "stacks": (VERL[verl],), "env": {"OWN_RAY": "1"}}
    run = train(tmp_path, tiny_moe, "+tim=tis", *CHECKABLE, **options)
    for step in (1, 2):
        check_step(run, step, {"tis": {}})


def test_workers_whose_environment_lacks_the_plugin_give_one_error(tmp_path, tiny_moe):
    # Without `site`, Python has the packages and misses the editable install.
    python = f"env PYTHONPATH={sysconfig.get_path('purelib')} {sys.executable} -S"
    run = train(tmp_path, tiny_moe, "+tim=tis", f"ray_kwargs.ray_init.runtime_env.py_executable='{python}'", fails=True)
    assert run.log.count("lacks the plugin") == 1 and "Traceback" not in run.log
