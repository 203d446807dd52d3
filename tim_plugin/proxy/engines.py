"""The engines that the proxy can stand in front of."""

import math
import secrets
from collections.abc import Callable, Sequence
from typing import ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor

from tim_plugin.data.routes import RouteLayout
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.engine.serving import ServingLoop
from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model
from tim_plugin.proxy.errors import ApiError, unsupported
from tim_plugin.proxy.limits import MAX_TOP
from tim_plugin.remote.client import Client, Refused, Unavailable
from tim_plugin.remote.protocol import Answer, Query


class _TopScheduler(Scheduler):
    tops: ClassVar[WeakKeyDictionary[Request, list[list[tuple[float, int]]] | None]] = WeakKeyDictionary()

    def _sample(self, sampling: Sampling, requests: list[Request], logits: Tensor) -> None:
        super()._sample(sampling, requests, logits)
        for request, row in zip(requests, logits, strict=True):
            if (top := self.tops.get(request)) is not None:
                values, ids = sampling.log_probs(row[None])[0].topk(min(MAX_TOP, len(row)))
                top.append([pair for pair in zip(values.tolist(), ids.tolist(), strict=True) if pair[0] > -math.inf])


class BuiltinEngine:
    def __init__(self, model: Model, decode: Callable[[Sequence[int]], str], routing_replay: bool) -> None:
        self._scheduler = _TopScheduler(model.eval(), routing_replay=routing_replay)
        self._loop, self._decode = ServingLoop(self._scheduler), decode

    async def generate(self, query: Query) -> Answer:
        seed = secrets.randbits(63) if query.seed is None else query.seed
        request = Request(query.prompt_ids, query.max_new_tokens, query.sampling, seed, query.stop_ids)

        def holds_stop() -> bool:
            # A token has at least one byte.
            return any(stop in self._decode(request.token_ids[-len(stop.encode()) - 1 :]) for stop in query.stop)

        top = self._scheduler.tops[request] = [] if query.top else None
        await self._loop.complete(request, holds_stop)
        answer = Answer(request.token_ids, request.log_probs, "length", top=top or [])  # the caller finds a stop
        if (routes := request.routes) is not None:
            answer.routes = routes[query.routes_from : -1]
        return answer


class HttpEngine:
    """A vLLM or SGLang server. Asks for routes if there is a `layout`; once some have come, every reply needs them.

    Nothing is streamed: vLLM's OpenAI streams carry no routes, and a reply cut off midway could not be recorded.
    """

    def __init__(self, client: Client, layout: RouteLayout | None = None) -> None:
        self._client, self._layout, self._returns_routes = client, layout, False

    async def generate(self, query: Query) -> Answer:
        engine = self._client.protocol.engine
        if query.seed is not None and engine == "sglang":
            raise unsupported("seed", "SGLang has no seed for a single request")
        try:
            answer = await self._client.complete(query, self._layout)
        except Refused as error:
            raise ApiError(400, str(error), "engine_refused") from None
        except Unavailable as error:
            raise ApiError(502, f"Nothing was recorded: {error}", "engine_error", may_pass=True) from None
        if answer.routes is not None:
            self._returns_routes = True
        elif self._returns_routes and answer.finish == "abort":
            return Answer([], [], "abort")  # tokens that cannot be replayed are sampled again
        elif self._returns_routes:
            raise TimError(f"{engine} returned no routes, although it did before")
        return answer
