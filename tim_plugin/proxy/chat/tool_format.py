"""Finds tool calls in a reply, in the form in which the model's chat template writes them."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json

from tim_plugin.proxy.chat.arguments import JSON, Arguments, skip_space

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_SEPARATORS = re.compile(r"[\s;,]*")
_LEADING_TAG = re.compile(r"\s*(<[^<>]*>)?\s*")


class Call(NamedTuple):
    """`id` is the one that the model wrote, in formats that have it write one."""

    name: str
    arguments: Mapping[str, object]
    id: str | None = None


class Section(NamedTuple):
    """A run of calls in a text. Cut at `first_end` and ended with `closing`, it would hold only the first."""

    start: int
    end: int
    calls: list[Call]
    first_end: int
    closing: str


class CallReader(Protocol):
    def sections(self, text: str, schemas: Mapping[str, Any]) -> Iterator[Section]:
        """Raises ValueError at a malformed call."""


def read_sections(reader: CallReader, text: str, schemas: Mapping[str, Any]) -> list[Section]:
    """There are none if any call is malformed."""
    try:
        sections = list(reader.sections(text, schemas))
        # Python's parser takes what a client's does not: NaN, lone surrogates and any depth.
        from_json(json.dumps([section.calls for section in sections]), allow_inf_nan=False)
    except (ValueError, RecursionError):
        return []
    return sections


@dataclass(frozen=True)
class ObjectReader:
    """Each call is a JSON object, name included. With no `opener`, a reply that calls a tool starts with one."""

    opener: str
    closer: str

    def sections(self, text: str, schemas: Mapping[str, Any]) -> Iterator[Section]:
        at = 0
        while (start := text.find(self.opener, at)) >= 0 and (self.opener or not at):
            at = skip_space(text, start + len(self.opener))
            if not self.opener:  # Llama may lead with a special token
                at = _LEADING_TAG.match(text).end()  # type: ignore[union-attr]
            listed = text.startswith("[", at)
            calls = list[Call]()
            ends = []
            at = skip_space(text, at + listed)
            while not calls or text.startswith("{", at):
                value, end = JSON.raw_decode(text, at)
                calls.append(self._call(value, schemas))
                ends.append(end)
                at = _SEPARATORS.match(text, end).end()  # type: ignore[union-attr]
            if listed and not text.startswith("]", at):
                raise ValueError("the list is not closed")
            end = at + 1 if listed else ends[-1]
            if self.closer and text.startswith(self.closer.strip(), after := skip_space(text, end)):
                end = after + len(self.closer.strip())
            yield Section(start, end, calls, ends[0], "]" * listed + self.closer)
            at = end

    def _call(self, value: object, schemas: Mapping[str, Any]) -> Call:
        if not isinstance(value, dict):
            raise ValueError("not a call")
        name = next((value[key] for key in _NAME_KEYS if key in value), None)
        arguments: object = next((value[key] for key in _ARGUMENT_KEYS if key in value), {})
        if len(value) == 1 and next(iter(value)) in schemas:  # {"NAME": ARGUMENTS}
            ((name, arguments),) = value.items()
        arguments = JSON.decode(arguments) if isinstance(arguments, str) else arguments
        # With no opener, only the name tells a call from an answer in JSON.
        if not isinstance(name, str) or not isinstance(arguments, dict) or not (self.opener or name in schemas):
            raise ValueError("not a call")
        identity = value.get("id")
        return Call(name, arguments, identity if isinstance(identity, str) else None)


@dataclass(frozen=True)
class NamedReader:
    """A call's name stands before its arguments.

    Attributes:
        first, further: what comes before the arguments of the first call, and between those of two calls. They have
            the group `name`, and may have `id`.
        ending, closing: what comes after the last call, as a pattern and as the template writes it.
        is_marked: whether `first` has more to it than a name.
    """

    first: re.Pattern[str]
    further: re.Pattern[str] | None
    ending: re.Pattern[str]
    closing: str
    arguments: Arguments
    is_marked: bool

    def sections(self, text: str, schemas: Mapping[str, Any]) -> Iterator[Section]:
        at = 0
        while head := self.first.search(text, at):
            if not self.is_marked and (
                head["name"] not in schemas or not text.startswith("{", skip_space(text, head.end()))
            ):
                at = head.end()
                continue
            start = head.start()
            calls = []
            ends = []
            while head:
                arguments, at = self.arguments.read(text, head.end(), schemas.get(head["name"]))
                calls.append(Call(head["name"], arguments, head.groupdict().get("id")))
                ends.append(at)
                is_empty = at == head.end()
                head = self.further and self.further.match(text, skip_space(text, at))
            rest = "".join(text[at:].split())
            if ending := self.ending.match(text, skip_space(text, at)):
                at = ending.end()
            elif not is_empty and "".join(self.closing.split()).startswith(rest):  # a stop string took the closers
                at = len(text)
            else:
                raise ValueError("a call is not closed")
            yield Section(start, at, calls, ends[0], self.closing)
