"""The proxy on a socket, through the official client."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.proxy.scripted import Engine, Talk, eventually, proxy, spell
from tests.proxy.styles import TOOLS, style
from tim_plugin import TimError
from tim_plugin.data.route_codec import decode_routes
from tim_plugin.log import logger
from tim_plugin.proxy import errors
from tim_plugin.proxy.access import session_key
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.limits import TIMEOUT_SECONDS, Limits
from tim_plugin.remote.protocol import Answer

CHATML = style("chatml")
QUESTION = [{"role": "user", "content": "sum"}]


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def url(engine):
    with proxy(CHATML.tokenizer, engine) as url:
        yield url


def client(url, name="one", key="none", **options):
    return openai.OpenAI(base_url=f"{url}/sessions/{name}/v1", api_key=key, max_retries=0, **options)


def ask(url, engine, reply="42", name="one", messages=QUESTION, **options):
    engine.script.append(spell(CHATML.tokenizer, reply) if isinstance(reply, str) else reply)
    return client(url, name, **options).chat.completions.create(model="any", messages=messages)


def records(url, name="one"):
    return httpx.get(f"{url}/sessions/{name}/trajectories").json()


def refusal(response, status):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert response.headers["x-should-retry"] == "false"
    return error


def test_a_stream_adds_up_to_the_plain_reply_and_records_the_same(url, engine):
    replies = [f"<think>\nhm\n</think>\n\nNow {CHATML.call({'times': 2})}{CHATML.call({})}", " é🙂 STOP", "x" * 300]
    engine.script += [spell(CHATML.tokenizer, reply) for reply in replies * 2]
    options = {"model": "any", "messages": QUESTION, "tools": TOOLS, "n": 3, "stop": "STOP", "max_tokens": 200}
    plain = client(url).chat.completions.create(**options, logprobs=True)
    with client(url, "two").chat.completions.create(
        **options, logprobs=True, stream=True, stream_options={"include_usage": True}
    ) as stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in stream:
            state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot

    def summary(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.finish_reason, choice.message.content, getattr(choice.message, "reasoning_content", None), calls

    assert list(map(summary, streamed.choices)) == list(map(summary, plain.choices))
    assert summary(plain.choices[0]) == ("tool_calls", "Now", "hm", [("repeat", '{"times":2}'), ("repeat", "{}")])
    assert [summary(choice)[:2] for choice in plain.choices[1:]] == [("stop", " é🙂 "), ("length", "x" * 200)]
    assert streamed.usage == plain.usage
    for one, two, choice in zip(records(url), records(url, "two"), plain.choices[::-1], strict=True):
        assert one | {"id": ""} == two | {"id": ""}
        assert len(decode_routes(one["routes"])) == len(one["token_ids"])
        assert [entry.logprob for entry in choice.logprobs.content] == one["rollout_log_probs"][one["turns"][0] :]
    assert plain.usage.completion_tokens == sum(sum(record["mask"]) for record in records(url))


def test_a_field_with_no_bearing_passes_and_an_unknown_one_is_named_once(url, engine, caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(errors, "_warned", set())
    known = {"store": True, "metadata": {"a": "b"}, "prompt_cache_retention": "24h", "parallel_tool_calls": False}
    for _ in range(2):
        engine.script.append([10])
        client(url).chat.completions.create(model="any", messages=QUESTION, extra_body=known | {"new_this_month": 1})
    assert len({record.message for record in caplog.records}) == 1 and "'new_this_month'" in caplog.text
    assert len({id(record) for record in caplog.records}) == 1


def test_an_error_that_a_retry_cannot_cure_is_sampled_once(url, engine):
    async def wrong(_):
        raise TimError("broken")

    engine.script += [wrong] * 3
    with pytest.raises(openai.InternalServerError, match="broken"):
        client(url).with_options(max_retries=2).chat.completions.create(model="any", messages=QUESTION)
    assert len(engine.queries) == 1 and openai.DEFAULT_TIMEOUT.read > TIMEOUT_SECONDS


def test_a_message_far_too_long_is_refused_with_little_of_it_encoded(monkeypatch):
    talk, encoded = Talk(CHATML.tokenizer), []
    codec = talk.session.template.codec
    monkeypatch.setattr(codec, "encode", lambda text, *a, f=codec.encode: encoded.append(len(text)) or f(text, *a))
    with pytest.raises(errors.ApiError, match="maximum context length is 4096"):
        talk.ask([{"role": "user", "content": "the sum " * 500_000}], "4")
    assert 0 < sum(encoded) < 100_000


def test_a_large_request_holds_up_no_other_session(url, engine, monkeypatch):
    reached, released, render = threading.Event(), threading.Event(), Template.render

    def slow(self, messages, *arguments, **options):
        if len(messages[0]["content"]) > 1000:
            reached.set()
            assert released.wait(60)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "render", slow)
    with ThreadPoolExecutor(1) as pool:
        body = {"messages": [{"role": "user", "content": "x" * 1_000_000}]}
        large = pool.submit(httpx.post, f"{url}/sessions/large/v1/chat/completions", json=body, timeout=60)
        assert reached.wait(60) and ask(url, engine).choices[0].message.content == "42"
        released.set()
    assert refusal(large.result(), 400)["code"] == "context_length_exceeded"


def test_models_and_unknown_routes(url):
    assert httpx.get(f"{url}/health").json() == httpx.get(f"{url}/sessions/one/health").json() == {"status": "ok"}
    assert [model.id for model in client(url).models.list()] == ["policy"]
    assert httpx.get(f"{url}/v1/models").json()["data"][0]["id"] == "policy"
    assert "/sessions/ID/v1" in refusal(httpx.post(f"{url}/v1/chat/completions"), 404)["message"]
    assert refusal(httpx.get(f"{url}/sessions/none/trajectories"), 404)["code"] == "session_not_found"
    refusal(httpx.post(f"{url}/sessions/.hidden/v1/chat/completions", json={"messages": QUESTION}), 400)


def test_what_cannot_be_honoured_is_refused_by_name(url, engine):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    refused = [
        ("frequency_penalty", 0.5),
        ("logit_bias", {"1": 2}),
        ("min_tokens", 3),
        ("guided_regex", "a+"),
        ("ignore_eos", True),
        ("response_format", {"type": "yaml"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/missing"}}}),
        ("tool_choice", "required"),  # with no tools
        ("tool_choice", {"type": "function", "function": {"name": "missing"}}),
        ("tool_choice", {"type": "custom"}),
        ("top_logprobs", 21),
        ("messages", QUESTION * 20_000),
        ("temperature", -1),
        ("temperature", "hot"),
        ("n", 1000),
        ("max_tokens", 0),
        ("stop", [""]),
        ("tools", [{"type": "web_search"}]),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("chat_template_kwargs", {"enable_tinking": False}),
        ("messages", []),
        ("messages", picture),
        ("messages", [{"role": "user", "content": "é" * 4096}]),
    ]
    with httpx.Client(base_url=f"{url}/sessions/one/v1") as web:
        for name, value in refused:
            response = web.post("/chat/completions", json={"messages": QUESTION, name: value})
            assert refusal(response, 400)["param"].split(".")[0] == name
        for body in (
            b"",
            b"[]",
            b"{",
            b"\xff",
            b"[" * 100_000,
            b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        ):
            refusal(web.post("/chat/completions", content=body), 400)
        assert not engine.queries
        engine.script.append([10])
        neutral = {"frequency_penalty": 0.0, "user": "u", "seed": None, "response_format": {"type": "text"}}
        sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5}
        body = json.dumps({"messages": QUESTION, **neutral, **sampling}).encode("utf-8-sig")
        assert web.post("/chat/completions", content=body).status_code == 200
    assert vars(engine.queries[0].sampling) == sampling and sampling.items() <= records(url)[0].items()


def test_a_session_s_key_opens_no_other(engine):
    with proxy(CHATML.tokenizer, engine, key="secret") as url:
        ask(url, engine, key=session_key("secret", "one"))

        def read(key, name="one"):
            return httpx.get(f"{url}/sessions/{name}/trajectories", headers={"authorization": f"Bearer {key}"})

        assert read("secret").json() == read(session_key("secret", "one")).json() != []
        for key in ("wrong", session_key("secret", "two")):
            assert refusal(read(key), 401)["code"] == "invalid_api_key"
        refusal(httpx.delete(f"{url}/sessions/one"), 401)
        with pytest.raises(openai.AuthenticationError):
            client(url).models.list()


@pytest.mark.parametrize("headers", [{"origin": "http://page.example"}, {"host": "page.example"}])
def test_with_no_key_a_web_page_is_refused(url, headers):
    refusal(httpx.get(f"{url}/v1/models", headers=headers), 403)


def test_sessions_share_no_tokens(url, engine):
    message = ask(url, engine, "the answer").choices[0].message
    ask(url, engine, "42", "two", [*QUESTION, message, *QUESTION])
    (record,) = records(url, "two")
    assert record["token_ids"][:-3] == CHATML.tokenizer.encode(CHATML.tokenizer.decode(record["token_ids"][:-3]))
    assert len(record["turns"]) == 1


def test_limits_on_bodies_and_sessions(engine):
    with proxy(CHATML.tokenizer, engine, limits=Limits(body_bytes=500, sessions=1)) as url:
        for content in (b" " * 501, iter([b" " * 300] * 2)):
            refusal(httpx.post(f"{url}/sessions/big/v1/chat/completions", content=content), 413)
        refusal(httpx.post(f"{url}/sessions/bad/v1/chat/completions", content=b"{"), 400)  # takes no place
        ask(url, engine)
        with pytest.raises(openai.RateLimitError):
            ask(url, engine, name="two")
        kept = records(url)
        assert httpx.delete(f"{url}/sessions/one").json() == kept != []
        ask(url, engine, name="two")


def test_an_ended_idle_or_open_session_is_written_once_as_a_capture(engine, tmp_path):
    def saved(name):
        return [
            json.loads(line) for path in tmp_path.glob(f"session-{name}-*") for line in path.read_text().splitlines()
        ]

    with proxy(CHATML.tokenizer, engine, limits=Limits(idle_seconds=0.3), capture=tmp_path) as url:
        ask(url, engine, name="idle")
        eventually(lambda: saved("idle"))
    with proxy(CHATML.tokenizer, engine, capture=tmp_path) as url:
        ask(url, engine, name="ended"), ask(url, engine, name="open")
        lines = httpx.get(f"{url}/sessions/ended/trajectories?format=jsonl").text.splitlines()
        assert httpx.delete(f"{url}/sessions/ended").json() == saved("ended") == list(map(json.loads, lines))
    assert [len(saved(name)) for name in ("idle", "ended", "open")] == [1, 1, 1]


@pytest.mark.parametrize("fault", ["timeout", "disconnect", "aborts for ever", "fails after a part"])
def test_a_fault_leaves_no_half_turn_and_loses_no_finished_one(engine, fault):
    started, cancelled = threading.Event(), threading.Event()

    async def part(_):
        return Answer([10, 11], [-1.0, -1.0], "abort")

    async def rest(_):
        started.set()
        if fault == "fails after a part":
            return Answer([1, 2, 3, 4, 5], [-1.0] * 4, "stop")
        if fault == "aborts for ever":
            engine.script.append(rest)
            return Answer([], [], "abort")
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    with proxy(CHATML.tokenizer, engine, timeout=60 if fault == "disconnect" else 1) as url:
        messages = [*QUESTION, ask(url, engine).choices[0].message, *QUESTION]
        before = records(url)
        engine.script.append(part)
        with pytest.raises(openai.APITimeoutError if fault == "disconnect" else openai.InternalServerError) as error:
            ask(url, engine, rest, messages=messages, timeout=1 if fault == "disconnect" else 60)
        assert started.is_set()
        if fault in ("timeout", "disconnect"):
            assert cancelled.wait(20)
        if fault == "fails after a part":
            assert error.value.status_code == 502 and "5 token ids with 4 log-probs" in error.value.message
        assert records(url) == before
        engine.script.clear()
        ask(url, engine, "4", messages=messages)  # the client's retry
        (record,) = records(url)
        assert len(record["turns"]) == 2 and sum(record["mask"]) == 5
