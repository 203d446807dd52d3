"""A vLLM or SGLang server under veRL, as the engine's side of a live diagnosis."""

import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ray.actor import ActorHandle

from tim_adapters.verl import workers
from tim_adapters.verl.engines import requests
from tim_plugin import TimError
from tim_plugin.doctor.live import in_engine
from tim_plugin.doctor.live.sides import EngineAnswer, TraceRequest
from tim_plugin.hf.settings import Settings

# Given a server and a request for `in_engine.answer`: each rank's reply.
AskServer = Callable[[Any, str], Awaitable[list[str]]]


class Access(NamedTuple):
    """A server, a context in which it takes requests, and whether ours are then the only ones."""

    server: ActorHandle
    awake: Callable[[], AbstractContextManager[object]]
    is_idle: bool


@dataclass
class ServerSide:
    """Without `ask`, the plugin does not run inside the engine, which then gives only log-probs."""

    access: Access
    temperature: float
    abort: requests.Abort
    ask: AskServer | None

    def __post_init__(self) -> None:
        self.is_idle = self.access.is_idle

    def awake(self) -> AbstractContextManager[object]:
        return self.access.awake()

    def settings(self) -> Settings:
        return {key: value for rank in self._ask("settings") for key, value in rank.items()}

    def prefill(self, watch: TraceRequest, seconds: float) -> EngineAnswer:
        if self.ask is None:
            in_engine.require_short(watch)
        output, answer = self._generate(watch, seconds, max_tokens=1, prompt_logprobs=0)
        answer.log_probs = [0.0, *(scores[0] for scores in requests.prompt_log_probs(output, watch.ids))]
        return answer

    def decode(self, watch: TraceRequest, tokens: int, seconds: float) -> EngineAnswer:
        output, answer = self._generate(watch, seconds, max_tokens=tokens, logprobs=True, ignore_eos=True)
        answer.ids = watch.ids + list(output.token_ids)
        answer.log_probs = [0.0] * len(watch.ids) + output.log_probs
        return answer

    def _generate(self, watch: TraceRequest, seconds: float, **params: object) -> tuple[Any, EngineAnswer]:
        greedy = {"temperature": 0.0, **params}
        request = partial(requests.generate, [self.access.server], self.abort, watch.ids, greedy, seconds)
        [output], trace = in_engine.traced(self._ask, watch, request)
        if not output.token_ids:
            raise TimError("it aborted the request")
        return output, EngineAnswer(watch.ids, [], trace, output.extra_fields.get("global_steps"))

    def _ask(self, request: object) -> list[Any]:
        if self.ask is None:
            return []
        call = workers.in_server_loop, self.ask, json.dumps(request)
        [replies] = workers.call_each([self.access.server], *call, seconds=workers.STEP_SECONDS)
        return in_engine.read_answers(replies)
