"""Users' own corrections, losses, recipes and agent loops, inside Ray's workers."""

import math
import re
import shutil

import pytest

from tests.launcher import ROOT, pip
from tests.runs.expected import check_step
from tests.training import ACTOR, CHECKABLE, ROLLOUT, train

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_moe):
    tmp_path = tmp_path_factory.mktemp("extensions")
    source, site = shutil.copytree(EXAMPLES / "tim_extras", tmp_path / "source"), tmp_path / "site"
    pip(tmp_path, "install", "--target", site, source)
    shutil.copy(EXAMPLES / "loose_plugin.py", tmp_path)
    return train(
        tmp_path,
        tiny_moe,
        "+tim=[ours,opsm]",
        "++tim.corrections.opsm.delta=0.02",
        "++tim.plugins=[loose_plugin.py]",
        "++tim.corrections.sequence_rejection=null",
        "++tim.corrections.max_ratio.limit=1.5",
        "++tim.corrections.min_probability.floor=0.03",
        "++tim.losses.rollout_reinforce.cap=1.2",
        f"{ACTOR}.policy_loss.loss_mode=rollout_reinforce",
        f"{ACTOR}.ppo_mini_batch_size=2",
        f"{ROLLOUT}.agent.default_agent_loop=reencoding",
        *CHECKABLE,
        f"--config-dir={EXAMPLES / 'my_recipes'}",
        path=[site],
        steps=3,
        fails=True,
    )


def test_an_agent_loop_that_reencodes_ends_the_run(run):
    assert re.search(
        r"in trajectory \S+, turn 1: at index \d+ the trainer has id \d+, where the engine had id", run.log
    )
    assert [update["step"] for update in run.updates] == [1, 2]


def test_an_installed_package_a_loose_file_and_a_users_recipe_with_opsm(run):
    methods = {
        "max_ratio": lambda rows: [[float(all(abs(t.d) <= math.log(1.5) for t in row))] * len(row) for row in rows],
        "min_probability": lambda rows: [[float(math.exp(t.rollout) >= 0.03) for t in row] for row in rows],
    }

    def loss(theta, old, rollout, advantages):
        return -(theta.detach() - rollout).exp().clamp(max=1.2) * advantages * theta

    before = {"tis": {"upper": 3}, "max_ratio": {}, "min_probability": {}}
    for step in (1, 2):
        check_step(run, step, before, {"opsm": {"delta": 0.02}}, mini_batches=2, kept=True, loss=loss, methods=methods)
    for name in (*methods, "opsm"):
        assert any(metrics[f"tim/{name}/dropped_token_ratio"] > 0 for metrics in run.steps.values())


def test_lora_with_two_segments_a_session_and_a_loose_files_loss(tmp_path, tiny_moe):
    # The first step removes the capture folder's parent and puts a file there.
    breaker = tmp_path / "reward.py"
    breaker.write_text(
        "import pathlib, shutil\nfrom tim_plugin.cli import demo_task\n"
        "def compute_score(**kwargs):\n"
        f"    shutil.rmtree({str(tmp_path / 'gone')!r}, ignore_errors=True)\n"
        f"    pathlib.Path({str(tmp_path / 'gone')!r}).touch()\n"
        "    return demo_task.compute_score(**kwargs)\n"
    )
    run = train(
        tmp_path,
        tiny_moe,
        "+tim=tis",
        "++tim.corrections.sequence_rejection.threshold=1",
        "++tim.capture.dir=gone/captures",
        f"++tim.plugins=[{EXAMPLES / 'loose_plugin.py'}]",
        f"{ACTOR}.policy_loss.loss_mode=reinforce",
        f"reward.custom_reward_function.path={breaker}",
        f"{ROLLOUT}.agent.default_agent_loop=two_segments",
        "actor_rollout_ref.model.lora_rank=4",
        "actor_rollout_ref.model.target_modules=[q_proj,v_proj,o_proj]",
        f"{ACTOR}.optim.lr=1e-2",
        f"{ACTOR}.use_kl_loss=true",
        steps=3,
    )
    first, last = run.updates[0], run.updates[-1]
    moved = {name for name, value in last["after"].items() if not value.equal(first["before"][name])}
    assert moved == {name for name in last["after"] if "lora_" in name} != set()

    # The policy has left its base model far behind, and the rollout has followed it.
    siblings = [row for row in last["rows"] if row["segment"] == 0]
    gaps = [(row["old_log_probs"] - row["rollout_log_probs"]).abs().mean() for row in siblings]
    moved_by = math.sqrt(2 * run.steps[3]["actor/kl_loss"])  # the typical change in a log-prob
    assert sum(gaps) / len(gaps) < min(0.04, moved_by / 5)

    assert {metrics["tim/rejected_sequence_ratio"] for metrics in run.steps.values()} == {0.5}
    assert any(row["advantages"].all() for row in siblings)
    assert run.steps[3]["tim/capture_failures"] >= 2 and "capture of step 1 was not written" in run.log
