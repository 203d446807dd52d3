"""Recognises the session's own replies among the messages that an agent sends back."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from pydantic_core import from_json

from tim_plugin.proxy.chat.marks import MARK
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.reply import Reply, cut
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tool_format import Call

Ids = tuple[int, ...]
_Calls = tuple[tuple[str, str], ...]


class Said(NamedTuple):
    """A message in the form in which messages are compared."""

    message: Message
    content: str
    reasoning: str | None
    calls: _Calls

    @property
    def key(self) -> tuple[str, _Calls]:
        return self.content.strip(), self.calls

    def has_reasoning_of(self, reply: Reply) -> bool:
        return (self.reasoning or "").strip() == (reply.reasoning or "")


class Echo(NamedTuple):
    """An assistant message traced to a reply. `part` holds its tokens if the agent cut the reply down."""

    source: "EchoSource"
    part: Ids | None = None


@dataclass(eq=False)
class EchoSource:
    """A reply, the digest of the messages before it, and what each of those was traced to."""

    reply: Reply
    digest: str
    echoes: list[Echo | None]


class Echoes:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._sources: list[EchoSource] = []
        self._by_key: dict[tuple[str, _Calls], list[EchoSource]] = {}
        self._calls: dict[str, Call] = {}

    def name_calls(self, reply: Reply) -> None:
        """Names them with the ids that the model wrote, unless it repeats one: agents take that for a repeated call."""
        for call in reply.calls:
            # Nine letters and digits, as some templates demand.
            if call.id and call.id not in self._calls:
                identity = call.id
            else:
                identity = secrets.token_hex(5)[:9]
            reply.call_ids.append(identity)
            self._calls[identity] = call

    def add(self, source: EchoSource) -> None:
        reply = source.reply
        self._sources.append(source)
        self._by_key.setdefault((reply.content.strip(), _comparable(reply.calls)), []).append(source)
        self._calls.update(zip(reply.call_ids, reply.calls, strict=True))

    def call(self, identity: str) -> Call | None:
        """Returns the call that the client got under this id."""
        return self._calls.get(identity)

    def read(self, message: Message) -> Said:
        calls = [(call.function.name, parsed(call.function.arguments)) for call in message.tool_calls or ()]
        said = Said(message, message.content, message.reasoning_content or message.reasoning, _comparable(calls))
        think = self._template.think
        inline = message.role == "assistant" and self._template.reasons and think.close in said.content
        if inline and said.key not in self._by_key:
            reasoning, content = think.split(said.content)
            return said._replace(content=content, reasoning=reasoning)
        return said

    def trace(self, said: Sequence[Said]) -> tuple[str, list[Echo | None]]:
        """Returns the digest of the messages, and each one's echo."""
        digests = _digests(said)
        echoes: list[Echo | None] = [None] * len(said)
        for index in reversed(range(len(said))):
            if said[index].message.role == "assistant" and (echo := self._find(said[index], digests[index])):
                echoes[index] = echo
                # The same text may have been sampled twice, as other tokens. This reply knows which came before it.
                if echo.source.digest == digests[index] and len(echo.source.echoes) == index:
                    echoes[:index] = echo.source.echoes
                    break
        return digests[-1], echoes

    def goes_on(self, messages: Sequence[Message]) -> bool:
        """Returns whether an assistant message is one of the replies, or stands where one was given."""
        said = [self.read(message) for message in messages]
        answered = {source.digest for source in self._sources}
        return any(
            one.message.role == "assistant" and (one.key in self._by_key or digest in answered)
            for one, digest in zip(said, _digests(said), strict=False)
        )

    def _find(self, said: Said, digest: str) -> Echo | None:
        call_ids = [call.id for call in said.message.tool_calls or ()]

        def likeness(source: EchoSource) -> tuple[bool, ...]:
            return source.reply.call_ids == call_ids, source.digest == digest, said.has_reasoning_of(source.reply)

        if sources := self._by_key.get(said.key):
            return Echo(max(reversed(sources), key=likeness))
        content = said.content.strip()
        for source in sorted(reversed(self._sources), key=likeness, reverse=True):
            reply = source.reply
            if said.calls and said.calls == _comparable(reply.calls):
                before = reply.text[: reply.calls_start].rstrip()
                if before.endswith(content):
                    start = len(before) - len(content) if content else reply.calls_start
                    return Echo(source, cut(self._template, reply, start, len(reply.text)))
            if content and not said.calls and (start := reply.text.rfind(content)) >= 0:
                return Echo(source, cut(self._template, reply, start, start + len(content)))
        return None


def parsed(arguments: object) -> object:
    try:
        return from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _digests(said: Sequence[Said]) -> list[str]:
    """Returns the digests of the messages before each one, and then of all."""
    running = blake2b(digest_size=12)
    digests = [""]
    for one in said:
        content = one.content.strip().replace(MARK, "\0")  # the next proxy has another
        running.update(f"\0{one.message.role}\0{content}\0{one.calls}".encode())
        digests.append(running.hexdigest())
    return digests


def _comparable(calls: Sequence[Sequence[object]]) -> _Calls:
    """Frameworks parse arguments and write them again, with other spacing or order."""
    return tuple((str(call[0]), json.dumps(call[1], sort_keys=True)) for call in calls)
