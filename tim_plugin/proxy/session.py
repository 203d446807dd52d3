"""One agent's conversation with the engine."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar

import anyio

from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError
from tim_plugin.proxy.chat.codec import shared_items
from tim_plugin.proxy.chat.echoes import EchoSource
from tim_plugin.proxy.chat.history import ChatHistory
from tim_plugin.proxy.chat.marks import MARK
from tim_plugin.proxy.chat.messages import IMAGE_ROLES, Message
from tim_plugin.proxy.chat.prompt import Prompt
from tim_plugin.proxy.chat.reply import Reply, read_text
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tools import Tools
from tim_plugin.proxy.chat.vision import PromptImage
from tim_plugin.proxy.chat_request import ChatRequest, Stored
from tim_plugin.proxy.errors import ApiError, context_full, unsupported, warn_once
from tim_plugin.proxy.limits import MAX_TURNS
from tim_plugin.proxy.raw import raw_prompt
from tim_plugin.proxy.sampling import CompletionEngine, Draw, Sample
from tim_plugin.proxy.steering import Steering
from tim_plugin.proxy.turns import Turn, branches, shared_tokens
from tim_plugin.remote.protocol import Query

_T = TypeVar("_T")
# A larger request is read and encoded on a thread, so that other sessions go on meanwhile.
_INLINE_BYTES = 32_000
# Not the default pool, where the built-in engine's steps would wait behind them.
_THREADS = ThreadPoolExecutor(4, "tim-proxy")
_THINKING_OPTIONS = ("enable_thinking", "thinking")


def work_size(body: bytes) -> int:
    """Returns the size to pass to `aside`. A small file can hold a large image."""
    return len(body) + _INLINE_BYTES * (b"base64" in body[:_INLINE_BYTES])


async def aside(size: int, work: Callable[..., _T], *arguments: object) -> _T:
    """Runs work whose time grows with a request of `size` bytes."""
    if size <= _INLINE_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


@dataclass(frozen=True)
class SessionSettings:
    """`response_length` bounds a sequence from its first reply on. `sampling` fills in what a request leaves out."""

    context_length: int
    response_length: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    keep_reasoning: bool = False
    timeout: float | None = None


class Session:
    """`write` is given a request's turns before they count. If it raises, they do not."""

    def __init__(self, template: Template, engine: CompletionEngine, settings: SessionSettings) -> None:
        self.template = template
        self._engine = engine
        self._settings = settings
        self.history = ChatHistory(template, settings.keep_reasoning)
        self.turns: list[Turn] = []
        self.write: Callable[[Sequence[Turn]], None] = lambda turns: None
        self.last_refusal: ApiError | None = None  # of the latest request
        self._by_reply: dict[Reply, Turn] = {}
        self._stored: dict[str, Turn] = {}
        self._images: dict[str, PromptImage] = {}

    def read_images(self, messages: Sequence[Message]) -> dict[str, PromptImage]:
        """Returns a request's images, by the digests that then stand for them in its messages."""
        with_images = [message for message in messages if MARK in message.content]
        if not with_images:
            return {}
        if not self.template.vision:
            raise unsupported("messages", f"Images are {self.template.image_support}")
        if any(message.role not in IMAGE_ROLES for message in with_images):
            raise unsupported("messages", "Only the user and tools can send images")
        return self.template.vision.read(with_images, self._images, self._settings.context_length)

    async def complete(self, chat_request: ChatRequest, size: int = 0) -> list[Turn]:
        """Returns the request's `n` choices. They are recorded together once all have finished, or not at all."""
        if len(self.turns) + chat_request.n > MAX_TURNS:
            raise ApiError(400, f"A session holds at most {MAX_TURNS} replies. Start another.", "session_full")
        tools = Tools(chat_request.tools, self.template, chat_request.added_tools)
        tools.check_shown(chat_request.messages)
        prompt = await aside(size, self.prompt, chat_request, self._settings.context_length)
        parent = self._parent(prompt)
        base, routes_from = self._base(prompt, parent)
        query = self._query(chat_request, prompt, parent, routes_from)
        turns = []
        for reply, sample in await self._sample(chat_request, query, tools, prompt.opening):
            self.history.echoes.name_calls(reply)
            source = EchoSource(reply, prompt.digest, prompt.echoes)
            pieces = [*prompt.pieces, reply.ids]
            is_raw = chat_request.raw is not None
            stored = self._shared(chat_request.stored)
            turns.append(
                Turn(source, pieces, sample, query.sampling, parent, base, routes_from, is_raw, stored, prompt.images)
            )
        self.write(turns[::-1])  # so that the first choice counts as the latest
        self.add(turns[::-1])
        self.history.remember(prompt)
        return turns

    def add(self, turns: Sequence[Turn]) -> None:
        for turn in turns:
            self.turns.append(turn)
            self._by_reply[turn.reply] = turn
            self._images |= {image.digest: image for image in turn.images}
            if not turn.is_raw:
                self.history.echoes.add(turn.source)
            if turn.stored:
                self._stored[turn.stored.name] = turn

    def stored(self, name: str) -> Stored | None:
        """Its reply is the last message."""
        if not (turn := self._stored.get(name)) or not turn.stored:
            return None
        return turn.stored._replace(messages=[*turn.stored.messages, Message.model_validate(turn.reply.message())])

    def is_continued_by(self, chat_request: ChatRequest) -> bool:
        """Returns whether the request goes on from a turn of this session."""
        if chat_request.raw is not None:
            return bool(self.prompt(chat_request, self._settings.context_length).replies)
        return self.history.echoes.goes_on(chat_request.messages)

    def prompt(self, chat_request: ChatRequest, limit: int) -> Prompt:
        if chat_request.raw is not None:
            return raw_prompt(self.template, chat_request.raw, [turn for turn in self.turns if turn.is_raw], limit)
        return self.history.prompt(
            chat_request.messages, chat_request.tools, self._options(chat_request), limit, chat_request.images
        )

    async def count_tokens(self, chat_request: ChatRequest, size: int) -> int:
        Tools(chat_request.tools, self.template)
        return (await aside(size, self.prompt, chat_request, 2 * self._settings.context_length)).length

    def trajectories(self) -> list[Trajectory]:
        return [branch.trajectory() for branch in branches(self.turns)]

    def _options(self, chat_request: ChatRequest) -> dict[str, Any]:
        template = self.template
        options = dict[str, Any]()
        template.check_options(chat_request.options)
        thinking = chat_request.thinking if chat_request.effort is None else chat_request.effort != "none"
        if thinking is not None:
            options |= dict.fromkeys([name for name in _THINKING_OPTIONS if template.has_option(name)][:1], thinking)
        if chat_request.effort is not None and (thinking or not options):
            if template.takes_effort(chat_request.effort):
                options["reasoning_effort"] = chat_request.effort
            else:
                message = (
                    f"The chat template does not use the reasoning_effort {chat_request.effort!r}, so it is ignored."
                )
                warn_once("reasoning_effort", message)
        return options | dict(chat_request.options)

    def _shared(self, stored: Stored | None) -> Stored | None:
        """What the last stored conversation has too is held only once."""
        if not stored or not self._stored or not (last := next(reversed(self._stored.values())).stored):
            return stored
        count = shared_items(last.messages, stored.messages)
        tools = last.tools if last.tools == stored.tools else stored.tools
        return stored._replace(messages=last.messages[:count] + stored.messages[count:], tools=tools)

    def _parent(self, prompt: Prompt) -> Turn | None:
        turns = (self._by_reply[reply] for reply in reversed(prompt.replies))
        alike = (turn for turn in turns if prompt.pieces[: len(turn.pieces)] == turn.pieces)
        return next((turn for turn in alike if _has_images_of(prompt, turn)), None)

    def _base(self, prompt: Prompt, parent: Turn | None) -> tuple[Turn | None, int]:
        """Returns the earlier turn that starts most like the prompt, and for how many of its tokens that one has
        routes.
        """
        echoed = next((self._by_reply[echo.source.reply] for echo in reversed(prompt.echoes) if echo), None)
        base = parent
        shared = parent.length if parent else 0
        for turn in dict.fromkeys([echoed, *self.turns[-1:]]):
            # The parent's tokens are trained with the routes that they were sampled with.
            if turn and turn is not parent and (parent is None or parent in turn.lineage()):
                if _has_images_of(prompt, turn):
                    count = shared_tokens(turn.pieces, prompt.pieces)
                else:
                    count = 0
                base, shared = (turn, count) if count > shared else (base, shared)
        return base, max(min(shared, base.routed, prompt.length - 1), 0) if base else 0

    def _query(self, chat_request: ChatRequest, prompt: Prompt, parent: Turn | None, routes_from: int) -> Query:
        settings = self._settings
        if not prompt.length:
            raise ApiError(400, "The prompt has no tokens.", param="messages")
        limit = settings.context_length
        if settings.response_length and parent:
            limit = min(limit, parent.first_start + settings.response_length)
        if prompt.length >= limit:
            raise context_full(limit, prompt.length)
        room = min(filter(None, (limit - prompt.length, settings.response_length, chat_request.max_tokens)))
        ids = list(chain.from_iterable(prompt.pieces))
        sampling = replace(settings.sampling, **chat_request.sampling)
        query = Query(
            ids,
            room,
            sampling,
            chat_request.seed,
            chat_request.stop,
            self.template.stop_ids,
            routes_from,
            chat_request.top,
        )
        vision = self.template.vision
        if not vision:
            return query
        return replace(query, images=prompt.images, image_id=vision.token_id)

    async def _sample(
        self, chat_request: ChatRequest, query: Query, tools: Tools, opening: str
    ) -> list[tuple[Reply, Sample]]:
        async def choice(index: int) -> tuple[Reply, Sample]:
            if index and query.seed is not None:
                own = replace(query, seed=query.seed + index)
            else:
                own = query
            draw = Draw(self._engine, own, self.template)
            if chat_request.raw is None:
                return await Steering(draw, self.template, chat_request.constraint, tools, opening).run()
            await draw.more()
            return read_text(self.template, draw.sample.ids, chat_request.stop), draw.sample

        # Each task costs a turn of the event loop at either end, so a single choice gets none.
        if chat_request.n > 1:
            tasks = [asyncio.create_task(choice(index)) for index in range(chat_request.n)]
        else:
            tasks = []
        try:
            with anyio.move_on_after(self._settings.timeout):
                return await asyncio.gather(*tasks) if tasks else [await choice(0)]
            raise ApiError(504, f"The engine took over {self._settings.timeout:g} s.", "engine_timeout")
        except TimError as error:
            raise ApiError(502, f"Nothing was recorded: {error}", "engine_error") from None
        finally:
            for task in tasks:
                task.cancel()


def _has_images_of(prompt: Prompt, turn: Turn) -> bool:
    """Two images of one size have the same tokens, so those do not tell whether a prompt goes on from a turn."""
    return [image.digest for image in prompt.images[: len(turn.images)]] == [image.digest for image in turn.images]
