"""Samples one reply in parts: through aborts, around forced tokens, and up to the first stop."""

import asyncio
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import unsupported
from tim_plugin.remote.protocol import Answer, KeptSets, Query

# The pause before asking again an engine that aborted with nothing sampled.
PAUSE_SECONDS = 0.25
# All that a sample holds for each token beside its id, with the value for a token that was not sampled.
COLUMNS: dict[str, Any] = {"mask": 0, "log_probs": 0.0, "versions": None, "top": ()}


class CompletionEngine(Protocol):
    async def generate(self, query: Query) -> Answer:
        """It may run on past a stop string or id, and gives up on the query when cancelled."""


@dataclass
class Sample:
    """A reply's tokens and all that belongs to them. `mask` is 0 for one that was forced.

    `routes` run from the query's `routes_from`, at most to the last token but one. `kept` is None unless the sampling
    truncates and the engine told the set of every token that it drew.
    """

    ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int | None] = field(default_factory=list)
    top: list[Sequence[tuple[float, int]]] = field(default_factory=list)
    routes: Tensor | None = None
    finish: str = "length"
    kept: KeptSets | None = None

    def append(self, ids: Sequence[int], **columns: Sequence[Any]) -> None:
        self.ids += ids
        for name, filler in COLUMNS.items():
            getattr(self, name).extend(columns.get(name) or [filler] * len(ids))


class Draw:
    """The sampling of one reply. Each part is drawn from the model's own distribution, given all before it."""

    def __init__(self, engine: CompletionEngine, query: Query, template: Template) -> None:
        self._engine = engine
        self.query = query
        self._template = template
        self.sample = Sample(kept=KeptSets.forced(0) if query.sampling.truncates else None)
        self._parts = 0

    @property
    def room(self) -> int:
        return self.query.max_new_tokens - len(self.sample.ids)

    def force(self, ids: Sequence[int]) -> None:
        """Forces as many of them as there is room for."""
        sample = self.sample
        ids = ids[: self.room]
        sample.append(ids)
        if sample.kept:
            sample.kept = sample.kept.joined(KeptSets.forced(len(ids)))
        if sample.ids and sample.ids[-1] in self.query.stop_ids:
            sample.finish = "stop"
        else:
            sample.finish = "length"

    def cut(self, length: int, finish: str = "length") -> None:
        sample = self.sample
        for name in ("ids", *COLUMNS):
            del getattr(sample, name)[length:]
        if sample.routes is not None:
            sample.routes = sample.routes[: len(self.query.prompt_ids) + length - 1 - self.query.routes_from]
        if sample.kept:
            sample.kept = sample.kept.head(length)
        sample.finish = finish

    async def more(self, limit: int | None = None, top: int = 0) -> None:
        """Samples up to `limit` tokens.

        An engine that aborts for a weight update is asked to go on from what it had.
        """
        sample = self.sample
        query = self.query
        start = len(sample.ids)
        end = min(query.max_new_tokens, start + (query.max_new_tokens if limit is None else limit))
        while len(sample.ids) < end:
            answer = await self._engine.generate(self._next_query(end, top))
            if answer.token_ids:
                self._take(answer)
            elif answer.finish == "abort":
                await asyncio.sleep(PAUSE_SECONDS)
                continue
            elif len(sample.ids) == start:
                raise TimError("the engine finished without sampling a token")
            if length := self._length_at_stop(start):
                self.cut(length, "stop")
                return
            if answer.finish != "abort":
                sample.finish = "stop" if answer.finish == "stop" else "length"
                return

    def _next_query(self, end: int, top: int) -> Query:
        query = self.query
        sample = self.sample
        if not (sample.ids or self._parts or top) and end == query.max_new_tokens:
            return query
        return replace(
            query,
            prompt_ids=query.prompt_ids + sample.ids,
            max_new_tokens=end - len(sample.ids),
            # The same seed would repeat the first part's random numbers.
            seed=None if query.seed is None else hash((query.seed, self._parts)) % 2**62,
            routes_from=query.routes_from + (0 if sample.routes is None else len(sample.routes)),
            top=max(query.top, top),
        )

    def _take(self, answer: Answer) -> None:
        sample = self.sample
        count = len(answer.token_ids)
        if self._parts and (sample.routes is None) != (answer.routes is None):
            raise TimError("the engine returned routes for only a part of a resumed reply")
        if answer.routes is not None:  # as a copy, since a slice would hold on to the whole prompt's
            sample.routes = torch.cat([answer.routes] if sample.routes is None else [sample.routes, answer.routes])
        if self.query.top and not answer.top:
            raise unsupported("top_logprobs", "The engine reports only the sampled token's log-prob")
        if answer.top and len(answer.top) != count:
            raise TimError(f"the engine returned the likeliest tokens for {len(answer.top)} of {count} positions")
        versions = [answer.weight_version] * count
        sample.append(answer.token_ids, mask=[1] * count, log_probs=answer.log_probs, versions=versions, top=answer.top)
        sample.kept = sample.kept.joined(answer.kept) if sample.kept and answer.kept else None
        self._parts += 1

    def _length_at_stop(self, start: int) -> int | None:
        """Returns the fewest tokens that hold a stop id or a whole stop string, from `start` on."""
        ids = self.sample.ids
        query = self.query
        length = next((index + 1 for index in range(start, len(ids)) if ids[index] in query.stop_ids), None)
        if not query.stop:
            return length
        while start and self.sample.mask[start - 1]:  # the string may have begun in the part before
            start -= 1

        def stopped(count: int) -> bool:
            text = self._template.decode(ids[start:count])
            return any(stop in text for stop in query.stop)

        last = length or len(ids)
        return bisect_left(range(last), True, key=stopped) if stopped(last) else length
