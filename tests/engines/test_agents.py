"""An OpenAI agent and veRL's own loops in one batch, over the makers' engines."""

import shutil
from collections import Counter

import pandas
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.calculator import model, train
from tests.engines.stacks import SGLANG, VLLM
from tests.launcher import ROOT
from tests.proxy.command import compare
from tests.training import Run, captures, main_ppo

pytestmark = pytest.mark.slow
PROGRAMS = ROOT / "tests" / "engines" / "programs"
LOOPS = ["tim_agent", "tool_agent", "single_turn_agent", "tool_agent"]


@pytest.fixture(scope="module")
def calculator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calculator")
    model.write_model(folder)
    return folder


def test_the_example_learns_to_use_its_calculator(calculator, tmp_path, monkeypatch, launcher_environment):
    monkeypatch.setattr(model, "write_model", lambda folder: shutil.copytree(calculator, folder))
    assert train.main(tmp_path) == 0, (tmp_path / "verl.log").read_text()[-6000:]
    run = Run(tmp_path)
    reward, turns = run.metric("critic/score/mean"), run.metric("num_turns/mean")
    assert sum(reward[-3:]) / 3 > reward[0] + 0.15 and turns[-1] > turns[0]
    assert set(run.metric("tim/passthrough_checked_ratio")) == {1}


@pytest.fixture(scope="module", params=[VLLM, SGLANG], ids=["vllm", "sglang"])
def run(request, calculator, tmp_path_factory):
    folder, rollout = tmp_path_factory.mktemp("agents"), "actor_rollout_ref.rollout"
    shutil.copytree(calculator, folder / "model")
    # Keener on its tool than the example's model, so that every loop is sure to call it.
    eager = AutoModelForCausalLM.from_pretrained(calculator)
    eager.lm_head.weight.data[AutoTokenizer.from_pretrained(calculator).convert_tokens_to_ids("<tool_call>")] *= 1.4
    eager.save_pretrained(folder / "model")
    model.write_dataset(folder / "data.parquet", 12)
    pandas.read_parquet(folder / "data.parquet").assign(agent_name=LOOPS * 3).to_parquet(folder / "data.parquet")
    settings = train.settings(folder, 3) | {
        "++tim.agent.function": f"{PROGRAMS / 'agents.py'}:agent",
        "++tim.capture.sequences": 999,
        f"{rollout}.multi_turn.function_tool_path": PROGRAMS / "agent_tools.py",
        "data.train_batch_size": len(LOOPS),
        "data.shuffle": False,
        "actor_rollout_ref.actor.ppo_mini_batch_size": len(LOOPS),
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 8,
        "actor_rollout_ref.actor.optim.lr": 1e-12,  # so that the saved model stays the reference
    }
    return main_ppo(folder, settings, "+tim=[moe,agent]", stacks=[request.param], watchers=(), fails=True)


def test_every_turn_of_every_loop_keeps_its_tokens_log_probs_and_routes(run):
    records = [record for record in captures(run.folder / "captures") if record["step"] == 2]
    segments = Counter(record["id"].rpartition("_")[0] for record in records)
    assert Counter(segments.values()) == {2: 8, 1: 24}  # the agent's draft is a sequence of its own
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    for count in (1, 2):  # veRL's tool loop, and ours
        several = [r for r in records if segments[r["id"].rpartition("_")[0]] == count and len(r["turns"]) > 1]
        assert any("<|im_start|>tool" in tokenizer.decode(record["token_ids"]) for record in several)
    gap, agreement = compare(run.folder / "model", records)
    assert gap < 0.2 and agreement > 0.95  # bf16 against float32
    assert run.metric("tim/k3")[1] < 2e-3
    assert run.metric("tim/passthrough_checked_ratio") == [1, 1]
    assert all(0 <= share < 0.5 for share in run.metric("tim/reencoding_differs_ratio"))


def test_the_guard_reads_the_engine_s_weights(run):
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.95
    assert "A weight sync did not land" not in run.log


def test_a_parameter_that_cannot_be_honoured_ends_the_run(run):
    assert "cannot be trained on: the agent" in run.log
    assert "temperature cannot be honoured. The run samples and scores with 1" in run.log


def test_python_sockets_stay_on_loopback(run):
    assert {call.split()[1] for call in run.socket_calls if not call.startswith("bind")} <= {"127.0.0.1", "::1"}
