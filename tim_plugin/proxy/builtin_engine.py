"""The built-in engine as the proxy's, stepped on a thread."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.errors import TimError
from tim_plugin.remote.protocol import Answer, Query


class BuiltinEngine:
    def __init__(self, model: Any, decode: Callable[[Sequence[int]], str], routing_replay: bool) -> None:
        self._scheduler = Scheduler(model.eval(), routing_replay=routing_replay)
        self._decode = decode
        self._arrivals: list[Request] = []
        self._open: dict[Request, tuple[Query, asyncio.Future[None]]] = {}
        self._runner: asyncio.Task[None] | None = None

    async def generate(self, query: Query) -> Answer:
        seed = secrets.randbits(63) if query.seed is None else query.seed
        request = Request(query.prompt_ids, query.max_new_tokens, query.sampling, seed, query.stop_ids)
        finished = asyncio.get_running_loop().create_future()
        self._open[request] = query, finished
        self._arrivals.append(request)
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        await finished
        routes = request.routes
        # The caller finds a stop among the tokens by itself.
        return Answer(
            request.token_ids,
            request.log_probs,
            "length",
            None,
            None if routes is None else routes[query.routes_from : -1],
        )

    async def _run(self) -> None:
        """The scheduler and its requests change only here, between steps."""
        while self._open:
            arrivals, self._arrivals = self._arrivals, []
            for request in arrivals:
                try:
                    self._scheduler.add(request)
                except TimError as error:
                    self._finish(request, error)
            for request, (query, finished) in self._open.items():
                if finished.cancelled() or self._holds_stop(request.token_ids, query.stop):
                    request.max_new_tokens = len(request.token_ids) + 1
            try:
                for request in await asyncio.to_thread(self._scheduler.step) if self._scheduler.busy else ():
                    self._finish(request, None)
            except Exception as error:
                for request in self._scheduler.abort():
                    self._finish(request, TimError(f"the built-in engine failed: {error}"))

    def _holds_stop(self, ids: list[int], stops: Sequence[str]) -> bool:
        # A token has at least one byte.
        return any(stop in self._decode(ids[-len(stop.encode()) - 1 :]) for stop in stops)

    def _finish(self, request: Request, error: Exception | None) -> None:
        _, finished = self._open.pop(request)
        if finished.cancelled():
            return
        if error:
            finished.set_exception(error)
        else:
            finished.set_result(None)
