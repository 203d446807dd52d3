"""One agent's conversation with the engine."""

import asyncio
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

from tim_plugin.data.capture import capture_record
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError
from tim_plugin.proxy.api.openai_chat import ChatRequest
from tim_plugin.proxy.chat.history import History, Prompt
from tim_plugin.proxy.chat.reply import Reply
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tools import Tools
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.limits import MAX_TURNS
from tim_plugin.proxy.sampling import Engine, Sample, sample
from tim_plugin.proxy.turns import Turn, trajectories
from tim_plugin.remote.protocol import Query

CONTEXT_FULL = "context_length_exceeded"
# A longer conversation is encoded on a thread, so that other sessions go on meanwhile.
_INLINE_CHARACTERS = 20_000


@dataclass(frozen=True)
class Settings:
    """`response_length` bounds a sequence from its first reply on. `sampling` fills in what a request leaves out."""

    context_length: int
    response_length: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    keep_reasoning: bool = False
    timeout: float | None = None


class Session:
    def __init__(self, template: Template, engine: Engine, settings: Settings) -> None:
        self.template, self._engine, self._settings = template, engine, settings
        self._history = History(template, settings.keep_reasoning)
        self.turns: dict[Reply, Turn] = {}
        self.last_refusal: ApiError | None = None  # of the latest request

    async def complete(self, request: ChatRequest) -> list[tuple[Reply, Turn]]:
        """The request's `n` choices. They are recorded together once all have finished, or not at all."""
        if len(self.turns) + request.n > MAX_TURNS:
            raise ApiError(400, f"A session holds at most {MAX_TURNS} replies. Start another.", "session_full")
        self.template.check_options(request.chat_template_kwargs)
        tools = Tools(request.tools, self.template.tool_format)
        arguments = (request.messages, request.tools, request.chat_template_kwargs)
        if sum(len(message.content) for message in request.messages) > _INLINE_CHARACTERS:
            prompt = await asyncio.to_thread(self._history.prompt, *arguments)
        else:
            prompt = self._history.prompt(*arguments)
        parent = self._parent(prompt)
        query = self._query(request, prompt, parent)
        choices = [
            (Reply(self.template, sampled.ids, prompt.opening, request.stop, tools), sampled)
            for sampled in await self._sample(query, request.n)
        ]
        for reply, sampled in reversed(choices):  # so that the first choice counts as the latest
            self._history.add(prompt, reply)
            self.turns[reply] = Turn(parent, [*prompt.pieces, reply.ids], sampled, query.sampling)
        return [(reply, self.turns[reply]) for reply, _ in choices]

    def trajectories(self) -> list[Trajectory]:
        return [trajectory for trajectory, _ in trajectories(list(self.turns.values()))]

    def records(self, name: str) -> list[dict[str, object]]:
        """The trajectories as lines of a capture file."""
        return [
            capture_record(trajectory, id=f"{name}/{index}", **(asdict(sampling) if sampling else {}))
            for index, (trajectory, sampling) in enumerate(trajectories(list(self.turns.values())))
        ]

    def _parent(self, prompt: Prompt) -> Turn | None:
        turns = (self.turns[reply] for reply in reversed(prompt.replies))
        return next((turn for turn in turns if prompt.pieces[: len(turn.pieces)] == turn.pieces), None)

    def _query(self, request: ChatRequest, prompt: Prompt, parent: Turn | None) -> Query:
        ids, settings = list(chain.from_iterable(prompt.pieces)), self._settings
        if not ids:
            raise ApiError(400, "The messages come to no token at all.", param="messages")
        limit = settings.context_length
        if settings.response_length and parent:
            limit = min(limit, parent.first_start + settings.response_length)
        if len(ids) >= limit:
            message = f"This model's maximum context length is {limit} tokens, and the messages take {len(ids)}."
            raise ApiError(400, message, CONTEXT_FULL, "messages")
        bounds = (limit - len(ids), settings.response_length, request.max_tokens, request.max_completion_tokens)
        given: dict[str, Any] = {"temperature": request.temperature, "top_p": request.top_p}
        given["top_k"] = request.top_k and max(request.top_k, 0)
        sampling = replace(settings.sampling, **{key: value for key, value in given.items() if value is not None})
        routes_from = parent.length - 1 if parent else 0
        return Query(
            ids, min(filter(None, bounds)), sampling, request.seed, request.stop, self.template.stop_ids, routes_from
        )

    async def _sample(self, query: Query, count: int) -> list[Sample]:
        seeds = [None if query.seed is None else query.seed + index for index in range(count)]
        tasks = [asyncio.create_task(sample(self._engine, replace(query, seed=seed), self.template)) for seed in seeds]
        try:
            done, pending = await asyncio.wait(
                tasks, timeout=self._settings.timeout, return_when=asyncio.FIRST_EXCEPTION
            )
            if errors := [error for task in done if (error := task.exception())]:
                raise errors[0]
            if pending:
                raise ApiError(504, f"The engine took over {self._settings.timeout:g} s.", "engine_timeout")
            return [task.result() for task in tasks]
        except TimError as error:
            raise ApiError(502, f"Nothing was recorded: {error}", "engine_error") from None
        finally:
            for task in tasks:
                task.cancel()
