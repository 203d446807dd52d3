"""The agent loop on a scripted engine. tests/engines/test_agents.py has whole runs."""

import asyncio
import copy
from types import SimpleNamespace

import pytest
from transformers import PretrainedConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import TokenOutput

from tests.adapters.verl.configs import composed
from tests.proxy.styles import style
from tim_adapters.verl.agent import loop as agent_loop
from tim_adapters.verl.agent import trace as agent_trace
from tim_adapters.verl.launch import launch
from tim_plugin import TimError
from tim_plugin.config import AgentConfig

AGENTS = """
async def talk(client, sample, turns=2, **options):
    messages = sample["messages"]
    for _ in range(turns):
        completion = await client.chat.completions.create(model="any", messages=messages, **options)
        messages += [completion.choices[0].message, {"role": "user", "content": "the sum"}]
    return {"score": 1, "note": 2}

async def forks(client, sample):
    return await talk(client, sample, n=2)

async def endless(client, sample):
    try:
        await talk(client, sample, 99)
    except Exception as error:
        raise RuntimeError("a framework's own error") from None

async def seeded(client, sample):
    await talk(client, sample, seed=1)

async def curious(client, sample):
    await talk(client, sample, top_logprobs=2)

async def formal(client, sample):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["5", "6"]}}}
    return await talk(client, sample, 1, response_format=form)

async def broken(client, sample):
    raise KeyError("tool")

async def silent(client, sample):
    return 1

async def undefined(client, sample):
    await talk(client, sample)
    return float("nan")

def plain(client, sample): ...
"""


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    path = tmp_path_factory.mktemp("agents") / "mine.py"
    path.write_text(AGENTS)
    return path


@pytest.fixture(scope="module")
def config():
    rollout = "actor_rollout_ref.rollout"
    return composed(f"{rollout}.name=vllm", "data.max_prompt_length=40", "data.max_response_length=100")


class Client:
    """Aborts every other call, and then has new weights."""

    calls = 0

    async def generate(self, request_id, prompt_ids, sampling_params):
        self.calls += 1
        ids, version = [20 + self.calls, 21][: sampling_params["max_tokens"]], self.calls // 2
        extra = {"min_global_steps": version, "max_global_steps": version}
        reason = "aborted" if self.calls % 2 else "completed"
        return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason=reason, extra_fields=extra)


def episode(config, function, **options):
    """The loop's output, and the fault that would end the run."""
    worker = SimpleNamespace(
        config=config,
        tokenizer=style("llama").tokenizer,
        rollout_config=omega_conf_to_dataclass(config.actor_rollout_ref.rollout),
        model_config=SimpleNamespace(path="m", hf_config=PretrainedConfig(), generation_config=None),
    )

    async def run():
        agent_loop.install(worker, AgentConfig(function=function, **options))
        agent_trace._rollout.set(rollout := agent_trace._Rollout("tim_agent"))
        loop = agent_loop.OpenAIAgentLoop(SimpleNamespace(config=config), Client())
        try:
            return await loop.run({}, raw_prompt=[{"role": "user", "content": "sum"}]), rollout.fault
        finally:
            loop.host._server.should_exit = True
            await loop.host._serving

    return asyncio.run(run())


def test_an_episode_with_resumed_turns_is_one_output(config, agents):
    output, fault = episode(config, f"{agents}:talk")
    sampled = [token for token, flag in zip(output.response_ids, output.response_mask, strict=True) if flag]
    assert (sampled, output.reward_score, fault) == ([21, 21, 22, 21, 23, 21, 24, 21], 1, None)
    extra = {"min_global_steps": 0, "max_global_steps": 2, "reward_extra_info": {"score": 1, "note": 2}}
    assert output.extra_fields == extra


def test_forks_fit_verl_s_lengths_and_the_older_trainer_refuses_them(config, agents):
    outputs, fault = episode(config, f"{agents}:forks")
    assert (len(outputs), fault, outputs[-1].reward_score) == (3, None, 1)
    assert max(len(output.prompt_ids) for output in outputs) == 40
    config = copy.deepcopy(config)
    config.trainer.use_v1 = False
    assert "trainer.use_v1=true" in episode(config, f"{agents}:forks")[1]


def test_an_episode_whose_every_token_was_forced_keeps_its_reward_and_trains_nothing(config, agents):
    output, fault = episode(config, f"{agents}:formal")
    assert (output.reward_score, fault, set(output.response_mask)) == (1, None, {0})


def test_an_agent_that_runs_out_of_room_is_trained_with_the_overflow_reward(config, agents):
    output, fault = episode(config, f"{agents}:endless", overflow_reward=-1)
    assert (output.reward_score, fault) == (-1, None) and 50 < len(output.response_ids) <= 100


@pytest.mark.parametrize(
    "name, message",
    [
        ("seeded", "seed cannot be honoured"),
        ("curious", "top_logprobs cannot be honoured"),
        ("silent", "nothing to train on"),
        ("undefined", "It returned nan"),
    ],
)
def test_a_misuse_ends_the_run_even_when_errors_are_skipped(config, agents, name, message):
    assert message in episode(config, f"{agents}:{name}", on_error="skip")[1]


def test_an_exception_ends_the_run_or_is_left_to_verl(config, agents):
    assert "KeyError: 'tool'" in episode(config, f"{agents}:broken")[1]
    with pytest.raises(KeyError):
        episode(config, f"{agents}:broken", on_error="skip")


@pytest.mark.parametrize(
    "override, message",
    [
        ("++tim.agent.function=null", "Name your function"),
        ("++tim.agent.function=missing.py:talk", "failed to load"),
        ("++tim.agent.function=mine.py:plain", "mine.py:plain is not an `async def` function"),
        ("actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent", "both choose the agent loop"),
    ],
)
def test_the_launch_stops_with_the_fix(agents, monkeypatch, override, message):
    monkeypatch.chdir(agents.parent)
    with pytest.raises(TimError, match=message):
        launch(composed("+tim=agent", "++tim.agent.function=mine.py:talk", override), on_cpu=False)


def test_the_launch_picks_the_loop_and_makes_the_path_absolute(agents, monkeypatch):
    monkeypatch.chdir(agents.parent)
    launch(config := composed("+tim=[tis,agent]", "++tim.agent.function=mine.py:talk"), on_cpu=False)
    assert config.tim.agent.function == f"{agents}:talk"
    assert config.actor_rollout_ref.rollout.agent.default_agent_loop == "tim_agent"
