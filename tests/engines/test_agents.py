"""An OpenAI agent and veRL's own loops in one batch, over the makers' engines."""

import functools
import json
import shutil
from collections import Counter

import httpx
import jsonschema
import openai
import pandas
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.calculator import model, train
from examples.calculator.agent import TOOLS
from tests.engines.stacks import SGLANG, VLLM
from tests.engines.test_servers import probed, sglang, vllm
from tests.launcher import ROOT
from tests.proxy.command import compare, tim_proxy
from tests.proxy.frameworks import QUIET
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


def write_eager_model(calculator, folder):
    """Keener on its tool than the example's model, so that every agent is sure to call it."""
    shutil.copytree(calculator, folder)
    eager = AutoModelForCausalLM.from_pretrained(calculator)
    eager.lm_head.weight.data[AutoTokenizer.from_pretrained(calculator).convert_tokens_to_ids("<tool_call>")] *= 1.4
    eager.save_pretrained(folder)


@pytest.mark.parametrize("mode", ["colocate_async", pytest.param("sync", marks=pytest.mark.sweep)])
def test_agents_on_other_clients_train_with_each_token_s_weight_version(calculator, tmp_path, mode):
    write_eager_model(calculator, tmp_path / "model")
    model.write_dataset(tmp_path / "data.parquet", 64)
    settings = train.settings(tmp_path, 3) | {
        "++tim.agent.function": f"{PROGRAMS / 'other_agents.py'}:agent",
        "++tim.capture.sequences": 999,
        "trainer.v1.trainer_mode": mode,
        "data.train_batch_size": 4,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 8,
        "actor_rollout_ref.rollout.n": 8,
    }
    run = main_ppo(tmp_path, settings, "+tim=[moe,agent]", watchers=(), env=QUIET)
    tokenizer, kinds, versions = AutoTokenizer.from_pretrained(tmp_path / "model"), Counter(), set()
    for record in filter(lambda each: any(each["mask"]), captures(tmp_path / "captures")):
        text, start = tokenizer.decode(record["token_ids"]), record["turns"][0]
        is_forced = not tokenizer.decode(record["token_ids"][:start]).endswith("assistant\n")
        kinds[int(record["id"].split("_")[-2]) % 4, "<|im_start|>tool" in text, is_forced] += 1
        assert [version is not None for version in record["weight_versions"]] == list(map(bool, record["mask"]))
        own = [version for version in record["weight_versions"] if version is not None]
        assert own == sorted(own) and own[-1] < record["step"]
        versions.update(own)
    assert kinds[0, True, False] and kinds[1, True, False] and kinds[2, False, True] and kinds[3, False, True]
    assert len(versions) > 1
    assert set(run.metric("tim/passthrough_checked_ratio")) == {1} and max(run.metric("actor/grad_norm")) > 0
    assert run.metric("tim/k3")[0] < 2e-3  # the first step's tokens are all the first weights'
    assert {call.split()[1] for call in run.socket_calls if not call.startswith("bind")} <= {"127.0.0.1", "::1"}


@pytest.mark.sweep
@pytest.mark.parametrize("engine, stack", [(vllm, VLLM), (sglang, SGLANG)], ids=["vllm", "sglang"])
def test_demands_are_met_on_the_makers_servers_with_true_log_probs(calculator, tmp_path, engine, stack):
    shutil.copytree(calculator, tmp_path / "model")
    schema = {
        "type": "object",
        "properties": {"sum": {"enum": [4, 5]}},
        "required": ["sum"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}
    options, records = {"model": "any", "tools": TOOLS, "max_tokens": 48}, []

    def talk(server):
        with tim_proxy("--model", tmp_path / "model", "--url", server.url, "--routing-replay") as url:
            client, messages = (
                openai.OpenAI(base_url=f"{url}/sessions/one/v1", api_key="none"),
                [{"role": "user", "content": "2+3"}],
            )
            create = functools.partial(client.chat.completions.create, messages=messages, **options)
            named = {"type": "function", "function": {"name": "multiply"}}
            messages += [create(tool_choice=named).choices[0].message, {"role": "tool", "content": "5"}]
            assert messages[1].tool_calls[0].function.name == "multiply"
            messages += [create(response_format=form).choices[0].message, messages[0]]
            jsonschema.validate(json.loads(messages[3].content), schema)
            (entry, *_) = create(logprobs=True, top_logprobs=3).choices[0].logprobs.content
            assert len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob >= entry.logprob
            records.extend(httpx.get(f"{url}/sessions/one/trajectories").json())

    probed(tmp_path, stack, *engine(False), talk)
    gap, agreement = compare(tmp_path / "model", records, torch.bfloat16)
    assert len(records) == 1 and records[0]["forced"] and gap < 0.02 and agreement > 0.95


@pytest.fixture(scope="module", params=[VLLM, SGLANG], ids=["vllm", "sglang"])
def run(request, calculator, tmp_path_factory):
    folder, rollout = tmp_path_factory.mktemp("agents"), "actor_rollout_ref.rollout"
    write_eager_model(calculator, folder / "model")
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
    gap, agreement = compare(run.folder / "model", records, torch.bfloat16)
    assert gap < 0.02 and agreement > 0.95  # bf16 against float32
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
