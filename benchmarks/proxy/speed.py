"""Time added to a request, 256 sessions at once, turn 100 of a long conversation, and a message that is too long."""

import asyncio
import json
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any

import httpx
import psutil
from pydantic_core import from_json, to_json

from tests.fixtures.proxy.stand_in import MODEL, REPLY_TOKENS, reply_to
from tim_plugin.proxy.api.openai_chat import ChatCompletionRequest
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.session import Session, SessionSettings
from tim_plugin.remote.protocol import Answer, Query


def added_time(proxy: str, engine: str, tokenizer: Any) -> None:
    """Four-turn conversations, in blocks that alternate with the same prompts sent straight to the engine."""
    connections = [HTTPConnection(url.removeprefix("http://")) for url in (proxy, engine)]

    def post(connection: HTTPConnection, path: str, body: Any) -> tuple[float, Any]:
        data, started = json.dumps(body).encode(), time.perf_counter()
        connection.request("POST", path, data)
        answer = connection.getresponse().read()
        return (time.perf_counter() - started) * 1000, json.loads(answer)

    through, direct = [], []
    for block in range(10):
        asked = []
        for session in range(block * 25, block * 25 + 25):
            messages = []
            for turn in range(4):
                messages.append({"role": "user", "content": f"Question {session}.{turn}: " + "what comes next? " * 10})
                took, answer = post(connections[0], f"/sessions/t{session}/v1/chat/completions", {"messages": messages})
                through.append(took)
                asked.append(list(messages))
                messages.append(answer["choices"][0]["message"])
        prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True)["input_ids"]
        direct += [post(connections[1], "/generate", {"input_ids": ids})[0] for ids in prompts]
    slow, fast = statistics.median(through), statistics.median(direct)
    print(
        f"median request: {slow:.2f} ms through the proxy, {fast:.2f} ms direct: {slow - fast:.2f} ms added (target 2)"
    )


async def concurrent(proxy: str, tokenizer: Any, sessions: int = 256, turns: int = 4) -> None:
    tls = httpx.create_ssl_context()

    async def talk(index: int) -> bool:
        async with httpx.AsyncClient(base_url=f"{proxy}/sessions/c{index}", verify=tls, timeout=120) as client:
            messages = []
            for turn in range(turns):
                messages.append({"role": "user", "content": f"session {index} turn {turn}"})
                answer = await client.post("/v1/chat/completions", json={"messages": messages})
                messages.append(answer.json()["choices"][0]["message"])
            (record,) = (await client.get("/trajectories")).json()
        ids = record["token_ids"]
        own = re.findall(r"session (\d+) turn", tokenizer.decode(ids)) == [str(index)] * turns
        whole = [ids[start : start + REPLY_TOKENS] == reply_to(ids[:start]) for start in record["turns"]]
        return own and whole == [True] * turns

    started = time.perf_counter()
    intact = sum(await asyncio.gather(*map(talk, range(sessions))))
    print(
        f"{intact} of {sessions} concurrent sessions of {turns} turns intact, in {time.perf_counter() - started:.1f} s"
    )


class _Instant:
    async def generate(self, query: Query) -> Answer:
        ids = reply_to(query.prompt_ids[-50:], 500)
        return Answer(ids, [-0.5] * len(ids), "stop")


async def long_conversation(tokenizer: Any, repeats: int = 9) -> None:
    """From the request's bytes to the engine's, and from its tokens to the reply's bytes, in one process."""
    template, encoded = Template(tokenizer), []
    encode = template.encode

    def counted(text: str, starts_prompt: bool = False) -> tuple[int, ...]:
        encoded.append(len(ids := encode(text, starts_prompt)))
        return ids

    template.encode = counted  # type: ignore[method-assign]
    messages: list[dict[str, Any]] = []
    session, counts, ours, theirs = Session(template, _Instant(), SessionSettings(1 << 17)), {}, [], []

    async def ask(number: int) -> tuple[float, dict[str, Any]]:
        text = f"{number:04} " + "The quick brown fox jumps over the lazy dog again. " * 42
        body = to_json({"messages": [*messages, {"role": "user", "content": text}]})
        encoded.clear()
        started = time.perf_counter()
        request, asked = ChatCompletionRequest.read(body, session)
        turns = await session.complete(asked)
        to_json([token for piece in turns[0].pieces for token in piece])
        to_json(whole := request.answer(MODEL, turns, template))
        return time.perf_counter() - started, whole | {"asked": from_json(body)["messages"]}

    for turn in range(1, 100):
        _, whole = await ask(turn)
        counts[turn], messages = sum(encoded), [*whole["asked"], whole["choices"][0]["message"]]
    for attempt in range(repeats):
        took, whole = await ask(100 + attempt)
        ours.append(took)
        started = time.perf_counter()
        tokenizer.apply_chat_template(whole["asked"], add_generation_prompt=True)
        theirs.append(time.perf_counter() - started)
    fast, slow = statistics.median(ours) * 1000, statistics.median(theirs) * 1000
    print(f"turn 100, {whole['usage']['prompt_tokens']} tokens: encodes {sum(encoded)} tokens (turn 2: {counts[2]})")
    print(f"  {fast:.1f} ms against {slow:.0f} ms to re-encode: {fast / slow:.3f} (target 0.1)")


def too_long(proxy: str, process: int, tokenizer: Any) -> None:
    """A 4 MB message, while another session asks over and over."""
    text, watched = "The quick brown fox jumps over 17 lazy dogs. " * 93_207, psutil.Process(process)

    def ask(client: httpx.Client, name: str, content: str) -> tuple[float, int]:
        body, started = to_json({"messages": [{"role": "user", "content": content}]}), time.perf_counter()
        status = client.post(f"{proxy}/sessions/{name}/v1/chat/completions", content=body).status_code
        return time.perf_counter() - started, status

    with httpx.Client(timeout=60) as client, ThreadPoolExecutor(1) as pool:
        before = peak = watched.memory_info().rss
        refusal, waits = pool.submit(ask, client, "large", text), list[float]()
        while not refusal.done():
            waits.append(ask(client, f"small{len(waits)}", "2+2")[0])
            peak = max(peak, watched.memory_info().rss)
    took, status = refusal.result()
    started = time.perf_counter()
    tokenizer.encode(text, verbose=False)
    whole = time.perf_counter() - started
    print(f"a {len(text) >> 20} MiB message: {status} after {took:.2f} s and {(peak - before) >> 20} MiB more,")
    print(
        f"  against {whole:.1f} s to encode it: {took / whole:.2f}."
        f" Another session waited {max(waits) * 1000:.0f} ms at most"
    )
