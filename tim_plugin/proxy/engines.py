"""The engines that the proxy can stand in front of."""

import asyncio
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor

from tim_plugin.data.routes import RouteLayout
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.engine.serving import ServingLoop
from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model
from tim_plugin.proxy.errors import ApiError, unsupported, warn_once
from tim_plugin.proxy.limits import MAX_KEPT_IDS, MAX_KEPT_TOP_K, MAX_TOP
from tim_plugin.proxy.sampling import PAUSE_SECONDS
from tim_plugin.remote.client import Client, Refused, Unavailable
from tim_plugin.remote.draws import Recording
from tim_plugin.remote.kept_sets import PROBE, LogProbMode, derive_sets, vllm_mode
from tim_plugin.remote.protocol import Answer, KeptSets, Query


class _TopScheduler(Scheduler):
    tops: ClassVar[WeakKeyDictionary[Request, list[list[tuple[float, int]]] | None]] = WeakKeyDictionary()
    kept_counts: ClassVar[WeakKeyDictionary[Request, int]] = WeakKeyDictionary()

    def _sample(self, sampling: Sampling, requests: list[Request], logits: Tensor) -> None:
        self.records_sets = sampling.truncates
        super()._sample(sampling, requests, logits)
        for request, row in zip(requests, logits, strict=True):
            if sampling.truncates:
                self.kept_counts[request] = self.kept_counts.get(request, 0) + len(request.kept_ids[-1])
                if self.kept_counts[request] > MAX_KEPT_IDS:
                    request.kept_ids.clear()
            if (top := self.tops.get(request)) is not None:
                values, ids = sampling.log_probs(row[None])[0].topk(min(MAX_TOP, len(row)))
                top.append([pair for pair in zip(values.tolist(), ids.tolist(), strict=True) if pair[0] > -math.inf])


class BuiltinEngine:
    def __init__(self, model: Model, decode: Callable[[Sequence[int]], str], routing_replay: bool) -> None:
        self._scheduler = _TopScheduler(model.eval(), routing_replay=routing_replay)
        self._loop = ServingLoop(self._scheduler)
        self._decode = decode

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
        if (sets := request.sampling_sets) is not None:
            answer.kept = KeptSets(sets[len(query.prompt_ids) :], request.log_probs)
        elif query.sampling.truncates:
            _warn_no_sets(f"they hold over {MAX_KEPT_IDS} ids in one reply. Bound them with top_k")
        return answer


class HttpEngine:
    """A vLLM or SGLang server. Asks for routes if there is a `layout`; once some have come, every reply needs them.

    Nothing is streamed: vLLM's OpenAI streams carry no routes, and a reply cut off midway could not be recorded.
    """

    def __init__(self, client: Client, layout: RouteLayout | None = None, vocabulary: int | None = None) -> None:
        self._client = client
        self._layout = layout
        self._vocabulary = vocabulary or math.inf
        self._returns_routes = False
        self._mode: LogProbMode | None = None
        self._probing = asyncio.Lock()
        self._max_top = math.inf  # until the server has refused to give so many top log-probs

    async def generate(self, query: Query) -> Answer:
        engine = self._client.protocol.engine
        if query.seed is not None and engine == "sglang":
            raise unsupported("seed", "SGLang has no seed for a single request")
        try:
            if query.sampling.truncates:
                answer = await self._complete_with_sets(query)
            else:
                answer = await self._complete(query, query.top)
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

    async def _complete(self, query: Query, top: int) -> Answer:
        top = int(min(top, self._vocabulary))  # more top log-probs than there are tokens crash either engine
        return await self._client.complete(query if top == query.top else replace(query, top=top), self._layout)

    async def _complete_with_sets(self, query: Query) -> Answer:
        max_top = self._max_top
        width = self._width(query.sampling, max_top)
        while True:
            try:
                answer = await self._complete(query, max(query.top, width))
                break
            except Refused:
                if width <= query.top:
                    raise
                max_top = width - 1  # vLLM has a limit, which is 20 by default
                width = self._width(query.sampling, MAX_TOP) if width > MAX_TOP else 0
        self._max_top = min(self._max_top, max_top)  # the same request passed with fewer, so that was the cause
        if width and answer.token_ids:
            sampling = replace(query.sampling, top_k=int(min(query.sampling.top_k, self._vocabulary)))
            answer.kept = derive_sets(answer, sampling, await self._log_prob_mode(query, width))
        if answer.token_ids and not answer.kept:
            _warn_no_sets(
                f"a server reports them only with a top_k of 1 to {MAX_KEPT_TOP_K}, and vLLM only up to its "
                f"--max-logprobs, which is {MAX_TOP} by default"
            )
        answer.top = [step[: query.top] for step in answer.top] if query.top else []
        return answer

    def _width(self, sampling: Sampling, max_top: float) -> int:
        """Returns how many top log-probs hold a kept set. 0 if the server cannot give that many."""
        if not 0 < sampling.top_k <= min(MAX_KEPT_TOP_K, max_top):
            return 0
        width = Recording(sets=True).width(sampling, keeps_ties=self._client.protocol.engine == "vllm")
        return int(min(width, max_top))

    async def _log_prob_mode(self, query: Query, width: int) -> LogProbMode:
        if self._client.protocol.engine == "sglang":
            return LogProbMode.TEMPERED
        async with self._probing:
            while self._mode is None:
                probe = await self._complete(Query(query.prompt_ids[: 1 if query.images else 8], 1, PROBE), width)
                if probe.token_ids:
                    self._mode = vllm_mode(probe)
                else:  # the engine is taking new weights
                    await asyncio.sleep(PAUSE_SECONDS)
        return self._mode


def _warn_no_sets(reason: str) -> None:
    warn_once("kept sets", f"A turn has its sampling settings, but not its kept sets: {reason}.")
