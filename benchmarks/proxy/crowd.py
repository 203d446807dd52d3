"""Many sessions at once, each on a connection of its own that it keeps, under a limit of open files."""

import asyncio
from typing import NamedTuple

import aiohttp

from benchmarks.proxy.stand_in import REPLY_TOKENS, reply_to
from tim_plugin.proxy.open_files import raise_limit


class Result(NamedTuple):
    """The sessions whose record holds all their turns, and the requests that got no 200."""

    whole: int
    failures: int


async def crowd(proxy: str, sessions: int = 1024, turns: int = 2) -> Result:
    """No request is retried. All sessions finish one turn before any takes the next, so they are all open at once."""
    raise_limit()  # for the clients' own ends
    talks: list[list[object]] = [[] for _ in range(sessions)]
    clients = [aiohttp.ClientSession(raise_for_status=True) for _ in range(sessions)]

    async def turn(index: int) -> None:
        talks[index].append({"role": "user", "content": f"session {index} turn {len(talks[index])}"})
        url = f"{proxy}/sessions/crowd{index}/v1/chat/completions"
        async with clients[index].post(url, json={"messages": talks[index]}) as answer:
            talks[index].append((await answer.json())["choices"][0]["message"])

    async def is_whole(index: int) -> bool:
        async with clients[index].delete(f"{proxy}/sessions/crowd{index}") as answer:
            (record,) = await answer.json()
        ids = record["token_ids"]
        held = [ids[start : start + REPLY_TOKENS] == reply_to(ids[:start]) for start in record["turns"]]
        return held == [True] * turns

    outcomes: list[object] = []
    for step in [*[turn] * turns, is_whole]:
        outcomes += await asyncio.gather(*map(step, range(sessions)), return_exceptions=True)
    await asyncio.gather(*(client.close() for client in clients))
    return Result(outcomes.count(True), sum(isinstance(outcome, Exception) for outcome in outcomes))
