"""An engine that says what it is told to, and a proxy in front of it on a real socket."""

import asyncio
import contextlib
import inspect
import json
import threading
import time
import zlib
from array import array
from collections import deque

import torch

from tim_plugin.proxy import server
from tim_plugin.proxy.api.openai_chat import ChatCompletionRequest
from tim_plugin.proxy.app import create_app
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.limits import Limits
from tim_plugin.proxy.session import Session, SessionSettings
from tim_plugin.proxy.sessions import Sessions
from tim_plugin.proxy.store import Store
from tim_plugin.remote.protocol import Answer

ABORT = "abort"


def fingerprints(ids):
    """For each position, a number that depends on every token up to it."""
    marks, mark = [], 0
    for token in ids:
        marks.append(mark := zlib.crc32(array("i", [token]), mark))
    return marks


def log_prob(mark, version):
    return -(mark % 9973 + 1) / 1000 - version


def route(mark, version):
    """One layer's two experts: the first tells the context, the second the weights."""
    return [[mark % 64, 64 + version % 64]]


class Engine:
    """An entry of `script` is ids, with ABORT for a weight update, or a function from the query to them.

    A coroutine function gives the whole answer.
    """

    def __init__(self):
        self.script, self.version, self.queries, self.answers = deque(), 0, [], []

    def say(self, tokenizer, text):
        """Letter by letter. If the proxy has forced the start of `text`, only the rest."""

        def rest(query):
            forced = tokenizer.decode(query.prompt_ids[-len(text) :])
            return spell(tokenizer, text[next(at for at in range(len(text), -1, -1) if forced.endswith(text[:at])) :])

        self.script.append(rest)

    async def generate(self, query):
        self.queries.append(query)
        ids = self.script.popleft()
        if inspect.iscoroutinefunction(ids):
            return await ids(query)
        ids = ids(query) if callable(ids) else ids
        finish, version = "stop", self.version
        if ABORT in ids[: query.max_new_tokens]:
            at = ids.index(ABORT)
            self.script.appendleft(ids[at + 1 :])
            ids, finish, self.version = ids[:at], "abort", version + 1
        elif len(ids) > query.max_new_tokens:
            ids, finish = ids[: query.max_new_tokens], "length"
        self.answers.append(ids)
        marks = fingerprints(query.prompt_ids + ids)
        routes = torch.tensor([route(mark, version) for mark in marks[query.routes_from : -1]], dtype=torch.int8)
        return Answer(
            ids, [log_prob(mark, version) for mark in marks[len(query.prompt_ids) :]], finish, version, routes
        )


class Talk:
    """One session, with no HTTP."""

    def __init__(self, tokenizer, template=None, context_length=4096, **settings):
        self.tokenizer, self.engine = tokenizer, Engine()
        self.session = Session(
            template or Template(tokenizer), self.engine, SessionSettings(context_length, **settings)
        )

    async def choices(self, messages, **options):
        request, ask = ChatCompletionRequest.read(json.dumps({"messages": messages, **options}).encode(), self.session)
        return request.answer("m", await self.session.complete(ask), self.session.template)["choices"]

    def ask(self, messages, reply, **options):
        """The model answers with `reply`: ids, or text that it spells letter by letter, as no tokenizer would."""
        self.engine.script.append(spell(self.tokenizer, reply) if isinstance(reply, str) else reply)
        return asyncio.run(self.choices(messages, **options))[0]["message"]

    @property
    def prompt(self):
        return self.engine.queries[-1].prompt_ids


def encode(tokenizer, text):
    """With no space put in front."""
    return tokenizer.encode(tokenizer.eos_token + text, add_special_tokens=False)[1:]


def spell(tokenizer, text):
    added, ids = tokenizer.added_tokens_decoder, []
    for token in encode(tokenizer, text):
        letters = tokenizer.convert_ids_to_tokens(token)
        whole = token in added or letters.startswith("<0x")
        ids += [token] if whole else tokenizer.convert_tokens_to_ids(list(letters))
    return [*ids, tokenizer.eos_token_id]


def assert_trained_as_sampled(records, engine):
    """Each run of trained tokens is one answer of the engine's, after the very prompt that it was given."""
    trained = []
    for record in records:
        for start in record["turns"]:
            end = [*record["mask"], 0].index(0, start)
            trained.append((record["token_ids"][:start], record["token_ids"][start:end]))
    assert trained == [(query.prompt_ids, ids) for query, ids in zip(engine.queries, engine.answers, strict=True)]


def eventually(condition, pause=0.01, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


@contextlib.contextmanager
def served(app):
    listener, web = server.listen("127.0.0.1", 0), server.WebServer(app)
    thread = threading.Thread(target=web.run, args=([listener],))
    thread.start()
    try:
        yield server.url_of(listener)
    finally:
        web.should_exit = True
        thread.join()


@contextlib.contextmanager
def proxy(
    tokenizer,
    engine,
    key=None,
    limits=None,
    capture=None,
    timeout=30,
    context_length=4096,
    model="policy",
    is_default=False,
    processor=None,
):
    template, settings = Template(tokenizer), SessionSettings(context_length, timeout=timeout)
    if processor:
        template.take_images(processor, {})
    store = capture and Store(capture, model, is_default)
    sessions = Sessions(lambda: Session(template, engine, settings), limits or Limits(), store)
    sessions.recover()
    with contextlib.closing(sessions), served(create_app(sessions, model, key)) as url:
        yield url
