"""Samples a batch from a running server, for callers that have no event loop."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import TypeVar

from tim_plugin.data.routes import RouteLayout, pad_routes
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.errors import TimError
from tim_plugin.remote.protocol import Query

# Requests go together, so that the server batches them as it does in training.
_AT_ONCE = 64
_TIMEOUT_SECONDS = 600
Result = TypeVar("Result")
# The likeliest (log-prob, id) pairs at each sampled token, best first.
Top = list[list[tuple[float, int]]]


class RemoteSampler:
    def __init__(self, url: str) -> None:
        from tim_plugin.remote.client import Client  # which a probe of the built-in engine need not wait for

        self._client = Client(url)
        self._run(self._client.connect())
        self.url = self._client.url
        self.model = self._client.protocol.model
        self.engine = self._client.protocol.engine

    def sample(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, seed: int, layout: RouteLayout | None
    ) -> list[tuple[Trajectory, Top]]:
        """Returns one completion for each prompt, with routes if there is a `layout` and the server returns them.

        At temperature 1 with no truncation, where every convention for log-probs agrees.
        """
        slots = asyncio.Semaphore(_AT_ONCE)

        async def complete(index: int, prompt: list[int]) -> tuple[Trajectory, Top]:
            query = Query(prompt, max_new_tokens, seed=seed * len(prompts) + index, top=2)
            async with slots:
                answer = await asyncio.wait_for(self._client.complete(query, layout), _TIMEOUT_SECONDS)
            ids = answer.token_ids
            if len(answer.top) != len(ids) or not all(answer.top):
                raise TimError(f"{self.engine} did not return the top log-probs of all {len(ids)} tokens")
            mask = [0] * len(prompt) + [1] * len(ids)
            values = [0.0] * len(prompt) + answer.log_probs
            routes = None if answer.routes is None else pad_routes(answer.routes, len(mask))
            return Trajectory(prompt + ids, mask, values, routes=routes), answer.top

        async def complete_all() -> list[tuple[Trajectory, Top]]:
            return await asyncio.gather(*(complete(index, list(prompt)) for index, prompt in enumerate(prompts)))

        return self._run(complete_all())

    def _run(self, work: Coroutine[object, object, Result]) -> Result:
        async def closing() -> Result:
            try:
                return await work
            except asyncio.TimeoutError:
                raise TimError(f"{self._client.url} took over {_TIMEOUT_SECONDS} s for a completion") from None
            finally:
                await self._client.close()

        return asyncio.run(closing())
