"""Turns a conversation into token ids, reusing every token that the engine sampled.

Each message that the model wrote is handed to the chat template as a placeholder. The rendered text then falls into
pieces: placeholders, which become the sampled ids, and the text between them, which is encoded once and remembered.
So the template decides what the model sees, whatever the agent has done to its history.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from pydantic_core import from_json

from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.reasoning import END_THINK, THINK, split_opening, split_reasoning
from tim_plugin.proxy.chat.reply import Reply
from tim_plugin.proxy.chat.template import Template

_MARK = f"@{secrets.token_hex(8)}"
# A reply's reasoning through to its answer, or the answer alone.
_PLACEHOLDER = re.compile(rf"{_MARK}(?:r(\d+)@.*?{_MARK}a\1@|a(\d+)@)", re.S)

Ids = tuple[int, ...]
_Calls = tuple[tuple[str, str], ...]


class _Said(NamedTuple):
    """A message in the form in which messages are compared."""

    message: Message
    content: str
    reasoning: str | None
    calls: _Calls

    @property
    def key(self) -> tuple[str, _Calls]:
        return self.content.strip(), self.calls


class _Echo(NamedTuple):
    """An assistant message traced to a reply. `part` holds its tokens if the agent cut the reply down."""

    source: "_Source"
    part: Ids | None = None


class _Source(NamedTuple):
    reply: Reply
    digest: int
    echoes: list[_Echo | None]


@dataclass
class Prompt:
    """`pieces` joined are the ids. `replies` lists those that it holds whole, in order."""

    digest: int
    echoes: list[_Echo | None]
    pieces: list[Ids] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    opening: str = ""
    encoded: dict[tuple[str, bool, bool], Ids] = field(default_factory=dict)


class History:
    """One session's replies. With `keep_reasoning` a reply stays whole, whatever the agent or the template drops."""

    def __init__(self, template: Template, keep_reasoning: bool) -> None:
        self._template, self._keep_reasoning = template, keep_reasoning
        self._sources: list[_Source] = []
        self._by_key: dict[tuple[str, _Calls], list[_Source]] = {}
        self._encoded: dict[tuple[str, bool, bool], Ids] = {}
        # Some templates write the date, which would change the prompt at midnight.
        self._now = datetime.now().strftime

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, object]], options: Mapping[str, Any]
    ) -> Prompt:
        """Changes nothing, so that a request which fails leaves no trace."""
        said = list(map(self._read, messages))
        prompt = self._trace(said)
        written = [self._write(*pair, index) for index, pair in enumerate(zip(said, prompt.echoes, strict=True))]
        text = self._template.render(written, tools, strftime_now=self._now, **options)
        if (form := self._template.tool_format) and form.stand_in:
            text = text.replace(form.stand_in, "")
        position = 0
        for match in _PLACEHOLDER.finditer(text):
            echo, before, position = (
                prompt.echoes[int(match[1] or match[2])],
                text[position : match.start()],
                match.end(),
            )
            assert echo
            reply = echo.source.reply
            if echo.part is not None:
                ids = echo.part
            elif match[1] or reply.reasoning is None or self._keep_reasoning:
                # A template may open a past reply with other think tags than the one to be generated.
                ids, before = reply.ids, split_opening(before)[0] + reply.opening
                prompt.replies.append(reply)
            else:
                ids = reply.answer_ids
            prompt.pieces += [self._encode(before, prompt), ids]
        prompt.pieces.append(self._encode(text[position:], prompt))
        prompt.opening = split_opening(text[position:])[1]
        return prompt

    def add(self, prompt: Prompt, reply: Reply) -> None:
        source = _Source(reply, prompt.digest, prompt.echoes)
        self._sources.append(source)
        self._by_key.setdefault((reply.content.strip(), _comparable(reply.calls)), []).append(source)
        self._encoded |= prompt.encoded

    def _read(self, message: Message) -> _Said:
        calls = [(call.function.name, _parsed(call.function.arguments)) for call in message.tool_calls or ()]
        said = _Said(message, message.content, message.reasoning_content or message.reasoning, _comparable(calls))
        inline = message.role == "assistant" and self._template.reasons and END_THINK in said.content
        if inline and said.key not in self._by_key:
            reasoning, content = split_reasoning(said.content)
            return said._replace(content=content, reasoning=reasoning)
        return said

    def _trace(self, said: list[_Said]) -> Prompt:
        digests = [0]
        for one in said:
            digests.append(hash((digests[-1], one.message.role, one.key)))
        echoes: list[_Echo | None] = [None] * len(said)
        for index in reversed(range(len(said))):
            if said[index].message.role == "assistant" and (echo := self._find(said[index], digests[index])):
                echoes[index] = echo
                # The same text may have been sampled twice, as other tokens. This reply knows which came before it.
                if echo.source.digest == digests[index]:
                    echoes[:index] = echo.source.echoes
                    break
        return Prompt(digests[-1], echoes)

    def _find(self, said: _Said, digest: int) -> _Echo | None:
        call_ids = [call.id for call in said.message.tool_calls or ()]

        def likeness(source: _Source) -> tuple[bool, ...]:
            return source.reply.call_ids == call_ids, source.digest == digest, _same_reasoning(said, source.reply)

        if sources := self._by_key.get(said.key):
            return _Echo(max(reversed(sources), key=likeness))
        content = said.content.strip()
        for source in sorted(reversed(self._sources), key=likeness, reverse=True):
            reply = source.reply
            if said.calls and said.calls == _comparable(reply.calls) and reply.content.endswith(content):
                start = reply.text.rindex(content, 0, reply.calls_start)
                return _Echo(source, reply.cut(start, len(reply.text)))
            if content and not said.calls and (start := reply.text.rfind(content)) >= 0:
                return _Echo(source, reply.cut(start, start + len(content)))
        return None

    def _write(self, said: _Said, echo: _Echo | None, index: int) -> dict[str, object]:
        """The message as the template gets it."""
        template, message = self._template, said.message
        reasoning = template.escape(said.reasoning) if said.reasoning else None
        if echo is None:
            content = said.content if message.role == "system" else template.escape(said.content)
        else:
            content, reply = f"{_MARK}a{index}@", echo.source.reply
            if echo.part is None and (reply.reasoning is None or self._keep_reasoning):
                reasoning = None
            elif echo.part is None and _same_reasoning(said, reply):
                reasoning = f"{_MARK}r{index}@"
        if reasoning and template.reasons and not template.has_reasoning_field:
            content = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"
        written: dict[str, object] = {"role": message.role, "content": content}
        if message.tool_calls and template.tool_format and echo:
            written = template.tool_format.placeholder(content)
        elif message.tool_calls and template.tool_format:
            calls = [(call.id, call.function.name, _parsed(call.function.arguments)) for call in message.tool_calls]
            written = template.tool_format.message(content, template.escape(calls))
        if reasoning and template.has_reasoning_field:
            written["reasoning_content"] = reasoning
        labels = {"name": message.name, "tool_call_id": message.tool_call_id}
        return written | {key: template.escape(label) for key, label in labels.items() if label}

    def _encode(self, text: str, prompt: Prompt) -> Ids:
        stop_ids = self._template.stop_ids
        ended = bool(prompt.pieces and prompt.pieces[-1] and prompt.pieces[-1][-1] in stop_ids)
        key = (text, not prompt.pieces, ended)
        if (ids := self._encoded.get(key)) is None:
            ids = self._template.encode(text, starts_prompt=not prompt.pieces)
            # The model ended its turn itself, so the template's end token is not added as well.
            prompt.encoded[key] = ids = ids[1:] if ended and ids and ids[0] in stop_ids else ids
        return ids


def _same_reasoning(said: _Said, reply: Reply) -> bool:
    return (said.reasoning or "").strip() == (reply.reasoning or "")


def _parsed(arguments: object) -> object:
    try:
        return from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _comparable(calls: Sequence[tuple[str, object]]) -> _Calls:
    """Frameworks parse arguments and write them again, with other spacing or order."""
    return tuple((name, json.dumps(arguments, sort_keys=True)) for name, arguments in calls)
