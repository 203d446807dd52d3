"""Other people's agents finish a two-tool task, and the records hold exactly what the engine sampled."""

import json
import subprocess
import sys

import httpx
import pytest

from tests.launcher import ROOT, installed
from tests.proxy import frameworks
from tests.proxy.frameworks import ANSWER, CALLS, QUIET
from tests.proxy.scripted import Engine, proxy
from tests.proxy.styles import style

# These end a task by calling a tool of their own.
FINAL = {
    "smolagents": ("final_answer", {"answer": ANSWER}),
    "pydantic_ai_typed": ("final_result", {"response": [ANSWER]}),
}
MODELS = ["chatml", "llama", pytest.param("granite", marks=pytest.mark.slow)]


def solve(name, model, run):
    """The session's records, after checking each sampled token's place in them."""
    model, engine = style(model), Engine()
    replies = [model.call(arguments, tool) for tool, arguments in CALLS]
    replies.append(model.call(*FINAL[name][::-1]) if name in FINAL else ANSWER)
    for reply in replies:
        engine.say(model.tokenizer, f"{model.think}hm\n</think>\n\n{reply}" if model.think else reply)
    with proxy(model.tokenizer, engine, context_length=1 << 15) as url:
        answer, called = run(f"{url}/sessions/one")
        records = httpx.get(f"{url}/sessions/one/trajectories").json()
    assert (answer, list(map(tuple, called))) == (ANSWER, CALLS)
    sampled = [
        query.prompt_ids + ids[: end + 1]
        for query, ids in zip(engine.queries, engine.answers, strict=True)
        for end in range(len(ids))
    ]
    trained = [record["token_ids"][: at + 1] for record in records for at, flag in enumerate(record["mask"]) if flag]
    assert len(engine.queries) == 3 and sorted(trained) == sorted(sampled)
    return records


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["agents_sdk", "anthropic_client", "pydantic_ai", "pydantic_ai_typed"])
@pytest.mark.parametrize("model", MODELS)
def test_an_agent_s_task_is_one_trajectory_of_the_engine_s_tokens(model, name, stream, monkeypatch):
    for variable, value in QUIET.items():
        monkeypatch.setenv(variable, value)
    frameworks.called.clear()
    (record,) = solve(name, model, lambda url: (getattr(frameworks, name)(url, stream), frameworks.called))
    assert ("forced" in record) == (name in FINAL and model != "chatml")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["smolagents", "llama_index", "langchain", "litellm", "litellm_anthropic"])
@pytest.mark.parametrize("model", ["chatml", "granite"])
def test_further_frameworks(model, name):
    def run(url):
        # With -S, so that it sees the frameworks' own versions and nothing of this environment.
        command = [sys.executable, "-S", ROOT / "tests" / "proxy" / "frameworks.py", name, url]
        ended = subprocess.run(command, env={"PYTHONPATH": str(installed("agents"))}, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr[-4000:]
        return json.loads(ended.stdout.splitlines()[-1])

    records = solve(name, model, run)
    # smolagents retells each call in its own words. LlamaIndex and LangChain drop reasoning.
    assert len(records) == (3 if name == "smolagents" or (model == "chatml" and "litellm" not in name) else 1)
