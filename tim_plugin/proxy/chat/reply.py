"""Sampled tokens read as an assistant message, and parts of that message traced back to tokens."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tool_format import Call, Section
from tim_plugin.proxy.chat.tools import Tools


@dataclass(eq=False)
class Reply:
    """Attributes:
    opening: how the prompt ended: its last run of whitespace and think tags.
    text: every token but a final stop id. `content` and `reasoning` end before `stop`, the string that ended it.
    answer_start, calls_start: in `text`.
    call_ids: those that the client gets, each used once in a session.
    """

    ids: tuple[int, ...]
    opening: str
    text: str
    content: str
    stop: str | None = None
    reasoning: str | None = None
    answer_start: int = 0
    calls_start: int = 0
    calls: list[Call] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)

    def message(self) -> dict[str, Any]:
        """Returns it in the form of OpenAI's chat, which `Message` reads."""
        written: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            written["reasoning_content"] = self.reasoning
        if self.calls:
            written["content"] = self.content or None
            written["tool_calls"] = [
                {
                    "id": identity,
                    "type": "function",
                    "function": {"name": name, "arguments": to_json(arguments).decode()},
                }
                for identity, (name, arguments, _) in zip(self.call_ids, self.calls, strict=True)
            ]
        return written


def read_text(template: Template, ids: Sequence[int], stops: Sequence[str], opening: str = "", given: int = 0) -> Reply:
    """Reads it with no meaning given to any of its text.

    A stop string does not count in the first `given` characters.
    """
    text = template.decode(_body(template, ids))
    end, stop = min(((at, stop) for stop in stops if (at := text.find(stop, given)) >= 0), default=(len(text), None))
    return Reply(tuple(ids), opening, text, text[:end], stop)


def read_reply(
    template: Template, ids: Sequence[int], opening: str, stops: Sequence[str], tools: Tools, given: int = 0
) -> tuple[Reply, list[Section]]:
    """The sections' positions count from the reply's `answer_start`."""
    reply = read_text(template, ids, stops, opening, given)
    think = template.think
    answer = shown = reply.content
    if template.reasons and (think.is_open(opening) or shown.lstrip().startswith(think.open)):
        reply.reasoning, answer = think.split(shown)
        reply.answer_start = len(shown) - len(answer) if think.close in shown else len(reply.text)
    elif template.reasons and shown.lstrip().startswith(think.close):  # how some models say that they will not reason
        answer = think.skip_opening(shown)
    sections = tools.read(shown[reply.answer_start :])
    reply.calls = [call for section in sections for call in section.calls]
    if not sections:
        reply.content = _unframed(answer, template.lead, template.trail)
        return reply, sections
    reply.calls_start = reply.answer_start + sections[0].start
    answer = shown[reply.answer_start :]
    edges = [0, *(edge for section in sections for edge in (section.start, section.end)), len(answer)]
    texts = [answer[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    frame = (template.tool_style and template.tool_style.text_frame) or ("", "")
    texts[0] = think.skip_opening(texts[0]) if template.reasons else texts[0]
    texts = [_unframed(_unframed(text, *frame), template.lead, template.trail).strip() for text in texts]
    reply.content = "\n".join(filter(None, texts))
    return reply, sections


def cut(template: Template, reply: Reply, start: int, end: int) -> tuple[int, ...]:
    """Returns the sampled tokens that spell `reply.text[start:end]`.

    Only what is left of a token at an edge is encoded.
    """
    body = _body(template, reply.ids)
    text = reply.text
    stop = reply.ids[len(body) :] if end == len(text) else ()
    first, last = whole_tokens(template, reply, start, end)
    if first is None or last is None:
        return template.encode(template.escape(text[start:end])) + stop
    left = text[start : len(template.decode(body[:first]))]
    right = text[len(template.decode(body[:last])) : end]
    return (*template.encode(left), *body[first:last], *template.encode(right), *stop)


def whole_tokens(template: Template, reply: Reply, start: int, end: int) -> tuple[int | None, int | None]:
    """Returns the range of the tokens that lie wholly in `reply.text[start:end]`.

    None if no token begins or ends there.
    """
    body = _body(template, reply.ids)

    @functools.cache
    def head(count: int) -> str:
        return template.decode(body[:count])

    def is_boundary(count: int) -> bool:
        text = head(count)
        whole = count == len(body) or (not text.endswith("\ufffd") and reply.text.startswith(text))
        return whole and start <= len(text) <= end

    def length(count: int) -> int:
        return len(head(count))

    counts = range(len(body) + 1)
    inside = counts[bisect_left(counts, start, key=length) : bisect_right(counts, end, key=length)]
    return next(filter(is_boundary, inside), None), next(filter(is_boundary, reversed(inside)), None)


def _body(template: Template, ids: Sequence[int]) -> Sequence[int]:
    return ids[:-1] if ids and ids[-1] in template.stop_ids else ids


def _unframed(text: str, lead: str, trail: str) -> str:
    if lead and text.lstrip().startswith(lead):
        text = text.lstrip().removeprefix(lead)
    if trail.strip() and text.rstrip().endswith(trail.strip()):
        text = text.rstrip().removesuffix(trail.strip())
    return text
