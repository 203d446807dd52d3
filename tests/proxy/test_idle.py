"""A session that went idle is whole when its agent returns, or the agent gets an error."""

import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.proxy.scripted import Engine, eventually, proxy
from tests.proxy.styles import style
from tests.training import captures
from tim_plugin.proxy.limits import Limits
from tim_plugin.proxy.store import default_folder

MODEL = style("chatml")
BRIEF = Limits(idle_seconds=0.05)


class Agent:
    def __init__(self, engine, name="one", task="sum"):
        self.engine = engine
        self.name = name
        self.task = task
        self.messages = []

    def turn(self, url):
        self.engine.say(MODEL.tokenizer, f"{self.task} {len(self.messages)}")
        asked = [*self.messages, {"role": "user", "content": self.task}]
        answer = httpx.post(f"{url}/sessions/{self.name}/v1/chat/completions", json={"messages": asked}, verify=False)
        if answer.is_success:
            self.messages = [*asked, answer.json()["choices"][0]["message"]]
        return answer

    def end(self, url):
        """The number of turns in each record."""
        records = httpx.delete(f"{url}/sessions/{self.name}", verify=False).raise_for_status().json()
        return [len(record["turns"]) for record in records]


def idle_journal(folder):
    eventually(lambda: list(folder.glob("idle/*.turns")))
    return next(folder.glob("idle/*.turns"))


def test_a_tool_call_that_outlasts_the_idle_timeout_costs_no_turn(tmp_path):
    with proxy(MODEL.tokenizer, engine := Engine(), limits=BRIEF, capture=tmp_path, is_default=True) as url:
        agent = Agent(engine)
        agent.turn(url), agent.turn(url)
        idle_journal(tmp_path)
        assert [len(record["turns"]) for record in captures(tmp_path)] == [2]
        agent.turn(url), agent.turn(url)
        idle_journal(tmp_path)
        assert agent.end(url) == [4]
    (record,) = captures(tmp_path)
    assert record["token_ids"] == engine.queries[-1].prompt_ids + engine.answers[-1]
    assert not list(tmp_path.rglob("*.turns"))


def test_requests_that_return_together_or_with_a_new_history_join_the_one_session(tmp_path):
    with proxy(MODEL.tokenizer, engine := Engine(), limits=BRIEF, capture=tmp_path, is_default=True) as url:
        Agent(engine).turn(url)
        idle_journal(tmp_path)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda task: Agent(engine, task=task).turn(url), ["a", "b", "c"]))
        assert Agent(engine).end(url) == [1] * 4


def test_an_idle_session_takes_no_place_and_returns_when_there_is_one(tmp_path):
    with proxy(MODEL.tokenizer, engine := Engine(), limits=Limits(sessions=1), capture=tmp_path) as url:
        (first := Agent(engine)).turn(url)
    with proxy(MODEL.tokenizer, engine, limits=Limits(sessions=1), capture=tmp_path) as url:
        second = Agent(engine, "two")
        assert second.turn(url).status_code == 200
        assert first.turn(url).status_code == 429
        assert len(engine.queries) == 2
        second.end(url)
        first.turn(url)
        assert first.end(url) == [2]


@pytest.mark.parametrize("loss", ["no capture", "removed", "cut"])
def test_an_agent_whose_turns_are_gone_gets_an_error_until_it_ends_the_session(tmp_path, loss):
    capture = None if loss == "no capture" else tmp_path
    with proxy(MODEL.tokenizer, engine := Engine(), limits=Limits(idle_seconds=0.2), capture=capture) as url:
        agent = Agent(engine)
        agent.turn(url)
        if loss == "removed":
            idle_journal(tmp_path).unlink()
        elif loss == "cut":
            path = idle_journal(tmp_path)
            path.write_bytes(path.read_bytes()[:-9])
        eventually(lambda: httpx.get(f"{url}/sessions/one/trajectories").status_code == 410, pause=0.3)
        for _ in range(2):
            refusal = agent.turn(url)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (410, "session_expired")
        assert len(engine.queries) == 1
        assert httpx.delete(f"{url}/sessions/one").status_code == 410
        assert Agent(engine).turn(url).status_code == 200


def test_in_the_default_folder_an_id_goes_on_only_for_its_own_agent(tmp_path):
    def running():
        return proxy(MODEL.tokenizer, engine, capture=tmp_path, is_default=True)

    engine = Engine()
    agents = [Agent(engine, task=task) for task in ("sum", "result", "sum")]
    for agent in agents[:2]:
        with running() as url:
            agent.turn(url)
    with running() as url:
        agents[2].turn(url)  # another job, with the same ID and task
        assert agents[2].end(url) == [1]
    with running() as one, running() as other:
        agents[0].turn(other), agents[1].turn(one)
        assert (agents[0].end(other), agents[1].end(one)) == ([2], [2])
    assert sorted(len(record["turns"]) for record in captures(tmp_path)) == [1, 2, 2]


@pytest.mark.parametrize("api", ["responses", "completions"])
def test_a_stored_reply_or_a_plain_prompt_goes_on_in_the_default_folder(tmp_path, api):
    engine, previous = Engine(), None
    for prompt in ("sum", "sum42 result"):
        engine.say(MODEL.tokenizer, "42")
        with proxy(MODEL.tokenizer, engine, capture=tmp_path, is_default=True) as url:
            client = openai.OpenAI(base_url=f"{url}/sessions/one/v1", api_key="none")
            if api == "responses":
                previous = client.responses.create(model="any", input="sum", previous_response_id=previous).id
            else:
                client.completions.create(model="any", prompt=prompt.replace("42", "42<|im_end|>"))
    assert [len(record["turns"]) for record in captures(tmp_path)] == [2]


def test_only_its_user_can_read_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = default_folder()
    with proxy(MODEL.tokenizer, engine := Engine(), capture=folder, is_default=True) as url:
        Agent(engine).turn(url)
    assert folder == tmp_path / "tim-plugin" / "sessions"
    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("session-*")]}
    assert modes == {"": 0o700, ".turns": 0o600, ".jsonl": 0o600}


def test_with_no_state_folder_the_default_is_a_private_temporary_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = default_folder()
    assert (folder.parent, stat.S_IMODE(folder.stat().st_mode)) == (tmp_path, 0o700)
