"""Serves a scheduler to concurrent callers. Steps run on a thread, and all else happens between two of them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.errors import TimError

_Result = TypeVar("_Result")


class ServingLoop:
    """With `gather_seconds`, an idle engine starts a batch only once no request has come for that long."""

    def __init__(self, scheduler: Scheduler, gather_seconds: float = 0.0) -> None:
        self.scheduler = scheduler
        self._gather_seconds = gather_seconds
        self._arrivals: list[Request] = []
        self._open: dict[Request, tuple[asyncio.Future[bool], Callable[[], bool]]] = {}
        self._stepping = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._open)

    async def complete(self, request: Request, is_enough: Callable[[], bool] = lambda: False) -> bool:
        """Returns False if it was aborted.

        It ends one token after `is_enough`, so that the tokens until then have routes.
        """
        self._open[request] = (result := asyncio.get_running_loop().create_future()), is_enough
        self._arrivals.append(request)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
        return await result

    async def abort(self) -> None:
        """End every request with the tokens that it has. No step runs until the caller next awaits."""
        async with self._stepping:
            self._arrivals.clear()
            self.scheduler.abort()
            self._finish(list(self._open), False)

    async def between_steps(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` while the model is free."""
        async with self._stepping:
            return await asyncio.to_thread(work)

    async def _run(self) -> None:
        while self._open:
            gathered = 0
            while not self.scheduler.running and gathered < len(self._open) < self.scheduler.max_batch:
                gathered = len(self._open)
                await asyncio.sleep(self._gather_seconds)
            async with self._stepping:
                try:
                    self._update()
                    self._finish(await asyncio.to_thread(self.scheduler.step), True)
                except Exception as error:
                    failed = [request for request in self._open if request not in self._arrivals]
                    self._finish(failed, TimError(f"the built-in engine failed: {error}"))
                    with suppress(RuntimeError):  # a GPU that has failed cannot hand over their routes
                        self.scheduler.abort()

    def _update(self) -> None:
        arrivals = self._arrivals
        self._arrivals = []
        for request in arrivals:
            try:
                self.scheduler.add(request)
            except Exception as error:
                self._finish([request], error)
        if cancelled := {request for request, (result, _) in self._open.items() if result.cancelled()}:
            self._finish(self.scheduler.abort(cancelled), False)
        for request, (_, is_enough) in self._open.items():
            if is_enough():
                request.max_new_tokens = len(request.token_ids) + 1

    def _finish(self, requests: list[Request], outcome: bool | Exception) -> None:
        for request in requests:
            result, _ = self._open.pop(request)
            if result.cancelled():
                continue
            if isinstance(outcome, Exception):
                result.set_exception(outcome)
            else:
                result.set_result(outcome)
