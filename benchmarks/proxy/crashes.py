"""`kill -9` at random moments under load. Every turn that a client saw has to be there after a restart."""

import asyncio
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from subprocess import Popen
from typing import Any, NamedTuple

import httpx

from benchmarks.proxy.stand_in import reply_to

Start = Callable[[], AbstractContextManager[tuple[str, Popen[str]]]]


class Result(NamedTuple):
    """Of the turns that were `answered`, how many were `found` with their tokens, in their session's one sequence."""

    answered: int
    found: int


def crash(start: Start, kills: int, sessions: int = 16, seed: int = 0) -> Result:
    """`start` runs the proxy, each time on the same capture folder. The sessions go on through every restart."""
    rng = random.Random(seed)
    talks: list[list[Any]] = [[] for _ in range(sessions)]
    # For each session, where each answered reply starts and ends.
    spans: list[list[tuple[int, int]]] = [[] for _ in range(sessions)]

    async def talk(client: httpx.AsyncClient, index: int, answered: Callable[[], None]) -> None:
        with suppress(httpx.TransportError):
            while True:
                asked = [*talks[index], {"role": "user", "content": f"session {index} turn {len(talks[index])}"}]
                answer = await client.post(f"/sessions/k{index}/v1/chat/completions", json={"messages": asked})
                body = answer.raise_for_status().json()
                talks[index] = [*asked, body["choices"][0]["message"]]
                spans[index].append((body["usage"]["prompt_tokens"], body["usage"]["total_tokens"]))
                answered()

    async def load(url: str, process: Popen[str]) -> None:
        target = sum(map(len, spans)) + rng.randint(sessions, 6 * sessions)

        def answered() -> None:
            if sum(map(len, spans)) == target:
                asyncio.get_running_loop().call_later(rng.random() / 100, process.kill)

        async with httpx.AsyncClient(base_url=url, timeout=120) as client:
            await asyncio.gather(*(talk(client, index, answered) for index in range(sessions)))

    for _ in range(kills):
        with start() as running:
            asyncio.run(load(*running))
    with start() as (url, _), httpx.Client(base_url=url, timeout=120) as client:
        listed: list[Any] = [
            client.delete(f"/sessions/k{index}").json() if own else [] for index, own in enumerate(spans)
        ]
    # A turn that was written but not answered is a branch of its own, since the client asked again.
    found = (
        max((_held(each["token_ids"], own) for each in records), default=0)
        for records, own in zip(listed, spans, strict=True)
    )
    return Result(sum(map(len, spans)), sum(found))


def _held(ids: list[int], spans: list[tuple[int, int]]) -> int:
    return sum(ids[start:end] == reply_to(ids[:start]) for start, end in spans)
