"""With a capture folder, no turn that a client saw is lost."""

import asyncio
import errno
import json
import os
import shutil
import socket
import threading
from datetime import datetime
from pathlib import Path

import httpx
import openai
import pytest

from tests.proxy.conversations import Conversation
from tests.proxy.scripted import Engine, Talk, proxy
from tests.proxy.styles import SCHEMA, style
from tests.training import captures
from tim_plugin.proxy import app
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.journal import Header, Journal, read_journal
from tim_plugin.proxy.turns import records

MODEL = style("chatml")
HEADER = Header(session="one", model="m", started=datetime(2020, 1, 1))


def respond(url, engine, reply="the answer", previous=None):
    engine.say(MODEL.tokenizer, reply)
    client = openai.OpenAI(base_url=f"{url}/sessions/one/v1", api_key="none")
    return client.responses.create(model="any", input="sum", previous_response_id=previous).id


def turn_counts(url):
    return [len(record["turns"]) for record in httpx.get(f"{url}/sessions/one/trajectories").json()]


def journaled(path, turns, reply="the answer"):
    talk, messages = Talk(MODEL.tokenizer), []
    talk.session.write = Journal(path, HEADER).append
    for number in range(turns):
        messages.append({"role": "user", "content": f"sum {number:03}"})
        messages.append(talk.ask(messages, reply))
    return path.read_bytes()


@pytest.mark.parametrize("name", ["chatml", "deepseek"])
def test_a_restart_before_each_turn_changes_nothing(name, tmp_path):
    template = Template(style(name).tokenizer)

    class Restarting(Conversation):
        async def turn(self):
            journal, turns, problem = (
                read_journal(self.path) if self.path.exists() else (Journal(self.path, HEADER), [], None)
            )
            assert not problem and list(records(turns, "")) == list(records(self.talk.session.turns, ""))
            self.talk.session = Talk(self.tokenizer, template, context_length=100_000).session
            self.talk.session._engine, self.talk.session.write = self.talk.engine, journal.append
            self.talk.session.add(turns)
            return await super().turn()

    for seed in range(25):
        conversation = Restarting(style(name), template, seed)
        conversation.path = tmp_path / f"{seed}.turns"
        asyncio.run(conversation.run())


def test_the_file_grows_as_the_conversation_does(tmp_path):
    lines = journaled(tmp_path / "one.turns", 30, "<think>hm</think>the answer").splitlines()
    assert len(lines[-1]) < 1.1 * len(lines[3])


def test_a_file_cut_at_any_byte_holds_the_turns_before_the_cut(tmp_path):
    data = journaled(path := tmp_path / "one.turns", 2)
    for length in range(0, len(data) + 1, 7):
        path.write_bytes(data[:length])
        _, turns, problem = read_journal(path)
        assert (len(turns), problem) == (max(data[: length + 1].count(b"\n") - 1, 0), None)


@pytest.mark.parametrize("damage", ["none", "torn", "editor", "garbled"])
def test_the_next_proxy_goes_on_from_what_is_on_disk(tmp_path, damage):
    with proxy(MODEL.tokenizer, engine := Engine(), capture=tmp_path / "first") as url:
        last = respond(url, engine, previous=respond(url, engine))
        folder = shutil.copytree(tmp_path / "first", tmp_path / "crashed")
    (path,) = folder.rglob("*.turns")
    data = path.read_bytes()
    edited = b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n").rstrip()
    path.write_bytes(
        {"none": data, "torn": data + b'[{"rep', "editor": edited, "garbled": data + b"[1]\nmore\n"}[damage]
    )
    for turns in (3, 4):
        with proxy(MODEL.tokenizer, engine, capture=folder) as url:
            last = respond(url, engine, previous=last)
        assert [len(record["turns"]) for record in captures(folder)] == [turns]  # one file, written again
    with proxy(MODEL.tokenizer, engine, capture=folder) as url:
        assert httpx.delete(f"{url}/sessions/one").json() == captures(folder)
    assert sorted(each.suffix for each in folder.iterdir()) == [".damaged"] * (damage == "garbled") + [".jsonl"]


def test_a_journal_of_format_1_opens_whole_and_goes_on(tmp_path):
    """The files in journals/ were written by commit 9a9aa9f: a stored response, and a thread of Anthropic's."""
    written = Path(__file__).with_name("journals")
    shutil.copytree(written, tmp_path / "open" / "gone", ignore=shutil.ignore_patterns("*.json"))
    (before,) = json.loads((written / "format-1-records.json").read_text())
    with proxy(MODEL.tokenizer, engine := Engine(), capture=tmp_path) as url:
        (record,) = httpx.get(f"{url}/sessions/one/trajectories").json()
        assert [(turn["temperature"], turn["top_k"]) for turn in record.pop("sampling")] == [(0.7, 0), (0.2, 5)]
        assert record == before
        engine.say(MODEL.tokenizer, "42")
        openai.OpenAI(base_url=f"{url}/sessions/one/v1", api_key="none").responses.create(
            model="any",
            input=[{"type": "function_call_output", "call_id": "late", "output": "42"}],
            tools=[{"type": "function", "name": "repeat", "parameters": SCHEMA}],
            previous_response_id="resp_98e9909b5745615f732dde31",
        )
        assert turn_counts(url) == [3]
        engine.say(MODEL.tokenizer, "42")
        thread = {"type": "continue", "previous_message_id": "msg_b3c33bc27872ac90a00548ff"}
        asked = {"messages": [{"role": "user", "content": "sum"}], "thread": thread}
        httpx.post(f"{url}/sessions/two/v1/messages", json=asked).raise_for_status()
        assert [len(record["turns"]) for record in httpx.delete(f"{url}/sessions/two").json()] == [2]
    journal, turns, problem = read_journal(next(tmp_path.rglob("*.turns")))
    assert (journal.header.format, len(turns), problem) == (3, 3, None)


def test_a_living_proxy_keeps_its_sessions_and_another_model_goes_on_with_none(tmp_path):
    with proxy(MODEL.tokenizer, engine := Engine(), capture=tmp_path) as url:
        last = respond(url, engine)
        with proxy(MODEL.tokenizer, engine, capture=tmp_path) as second:
            assert httpx.get(f"{second}/sessions/one/trajectories").status_code == 404
        respond(url, engine, previous=last)
    next(tmp_path.glob("*.jsonl")).unlink()
    with proxy(MODEL.tokenizer, engine, capture=tmp_path, model="other") as url:
        assert httpx.get(f"{url}/sessions/one/trajectories").status_code == 404
    assert [len(record["turns"]) for record in captures(tmp_path)] == [2]


def test_a_session_that_went_idle_while_no_proxy_ran_is_ended(tmp_path):
    with proxy(MODEL.tokenizer, engine := Engine(), capture=tmp_path) as url:
        respond(url, engine)
    os.utime(next(tmp_path.rglob("*.turns")), (0, 0))
    with proxy(MODEL.tokenizer, engine, capture=tmp_path) as url:
        respond(url, engine)
        assert turn_counts(url) == [1]
    assert len(captures(tmp_path)) == 2


def test_a_turn_that_the_disk_does_not_take_is_not_answered_and_spoils_no_other(tmp_path, monkeypatch):
    def full(file, data, offset, write=os.pwrite):
        write(file, data[:99], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    with proxy(MODEL.tokenizer, engine := Engine(), capture=tmp_path) as url:
        first = respond(url, engine)
        with monkeypatch.context() as patched, pytest.raises(openai.InternalServerError, match="No space left"):
            patched.setattr(os, "pwrite", full)
            respond(url, engine, previous=first)
        respond(url, engine, "42", first)
        (path,) = tmp_path.rglob("*.turns")
        assert [turn.reply.content for turn in read_journal(path)[1]] == ["the answer", "42"]
        (tmp_path / f"{path.stem}.jsonl").mkdir()  # so that its capture cannot be written
        assert httpx.delete(f"{url}/sessions/one").status_code == 507 and turn_counts(url) == [2]


def test_a_delete_whose_client_is_gone_ends_nothing_and_one_that_arrived_can_be_repeated(monkeypatch):
    started, left, listed = threading.Event(), threading.Event(), app._listed

    def slow(turns, name):
        started.set()
        assert left.wait(60)
        yield from listed(turns, name)

    with proxy(MODEL.tokenizer, engine := Engine()) as url:
        respond(url, engine)
        monkeypatch.setattr(app, "_listed", slow)
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as client:
            client.sendall(b"DELETE /sessions/one HTTP/1.1\r\nhost: localhost\r\n\r\n")
            assert started.wait(60)
        httpx.get(f"{url}/health")  # by when the proxy has seen the connection close
        left.set()
        monkeypatch.undo()
        assert turn_counts(url) == [1]
        first, again = (httpx.delete(f"{url}/sessions/one").text for _ in range(2))
        assert first == again and len(json.loads(first)) == 1
        assert httpx.get(f"{url}/sessions/one/trajectories").status_code == 404
