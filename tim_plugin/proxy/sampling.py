"""Samples one reply to its end: through aborts, and up to the first stop."""

import asyncio
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.proxy.chat.template import Template
from tim_plugin.remote.protocol import Answer, Query

# The pause before asking again an engine that aborted with nothing sampled.
_PAUSE_SECONDS = 0.25


class Engine(Protocol):
    async def generate(self, query: Query) -> Answer:
        """It may run on past a stop string or id, and gives up on the query when cancelled."""


@dataclass
class Sample:
    """Sampled tokens and all that belongs to them. `routes` are as an `Answer`'s."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int | None] = field(default_factory=list)
    routes: Tensor | None = None
    finish: str = "length"

    def extend(self, answer: Answer) -> None:
        if not self.ids:
            self.routes = answer.routes
        elif self.routes is not None and answer.routes is not None:
            self.routes = torch.cat([self.routes, answer.routes])
        elif self.routes is not None or answer.routes is not None:
            raise TimError("the engine returned routes for only a part of a resumed reply")
        self.ids += answer.token_ids
        self.log_probs += answer.log_probs
        self.versions += [answer.weight_version] * len(answer.token_ids)

    def stop_at(self, length: int) -> None:
        if self.routes is not None:
            self.routes = self.routes[: len(self.routes) - (len(self.ids) - length)]
        del self.ids[length:], self.log_probs[length:], self.versions[length:]
        self.finish = "stop"


async def sample(engine: Engine, query: Query, template: Template) -> Sample:
    """An engine that aborts for a weight update is asked to go on from what it had sampled."""
    result, part = Sample(), query
    while True:
        answer = await engine.generate(part)
        if answer.token_ids:
            result.extend(answer)
        elif answer.finish == "abort":
            await asyncio.sleep(_PAUSE_SECONDS)
            continue
        elif not result.ids:
            raise TimError("the engine finished without sampling a token")
        if length := _length_at_stop(result.ids, query, template):
            result.stop_at(length)
            return result
        if answer.finish != "abort" or len(result.ids) >= query.max_new_tokens:
            result.finish = "stop" if answer.finish == "stop" else "length"
            return result
        prompt = query.prompt_ids + result.ids
        part = replace(
            query,
            prompt_ids=prompt,
            max_new_tokens=query.max_new_tokens - len(result.ids),
            # The same seed would repeat the first part's random numbers.
            seed=None if query.seed is None else hash((query.seed, len(result.ids))) % 2**62,
            routes_from=len(prompt) - 1,
        )


def _length_at_stop(ids: list[int], query: Query, template: Template) -> int | None:
    """The fewest tokens that hold a stop id or a whole stop string."""
    length = next((index + 1 for index, token in enumerate(ids) if token in query.stop_ids), None)

    def stopped(count: int) -> bool:
        text = template.decode(ids[:count])
        return any(stop in text for stop in query.stop)

    last = length or len(ids)
    return bisect_left(range(last), True, key=stopped) if query.stop and stopped(last) else length
