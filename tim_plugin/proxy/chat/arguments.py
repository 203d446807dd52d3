"""The ways in which the arguments of a call are spelled. Each reader raises ValueError at malformed ones."""

import json
import re
from dataclasses import dataclass
from typing import Any, Protocol

from tim_plugin.proxy.chat.literals import Literals
from tim_plugin.proxy.chat.schemas import properties, typed, types_of

# Models write line breaks in strings as they are.
JSON = json.JSONDecoder(strict=False)
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.S)
_SPACE = re.compile(r"\s*")


def skip_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


class Arguments(Protocol):
    def read(self, text: str, at: int, schema: Any) -> tuple[dict[str, object], int]:
        """Returns the arguments that start at `at`, and where they end."""


class JsonArguments:
    def read(self, text: str, at: int, schema: Any) -> tuple[dict[str, object], int]:
        arguments, end = JSON.raw_decode(text, skip_space(text, at))
        if not isinstance(arguments, dict):
            raise ValueError("no object")
        return arguments, end


@dataclass(frozen=True)
class BracketArguments:
    """`(key="value")` or `{key:value}`. See `Literals` for the fields."""

    quote: str = ""
    raw: bool = False

    def read(self, text: str, at: int, schema: Any) -> tuple[dict[str, object], int]:
        reader = Literals(text, at, self.quote)
        return reader.members(self.raw), reader.at


@dataclass(frozen=True)
class TagArguments:
    """A pair of tags for each argument.

    Attributes:
        opener: what comes before a value, with the groups `key` and, if the format states types, `kind`.
        closer: what comes after it.
        has_cdata: whether a value may stand in XML's CDATA brackets.
        ending: what comes after a call's last argument.
        start: what comes before a call's first.
    """

    opener: re.Pattern[str]
    closer: re.Pattern[str]
    has_cdata: bool
    ending: re.Pattern[str]
    start: re.Pattern[str]

    def read(self, text: str, at: int, schema: Any) -> tuple[dict[str, object], int]:
        arguments: dict[str, object] = {}
        while found := self.opener.match(text, skip_space(text, at)):
            key = found["key"]
            kind = found.groupdict().get("kind")
            if key in arguments:
                raise ValueError("a key twice")
            end = self._end_of_value(text, found.end(), schema)
            value = text[found.end() : end.start()]
            allowed = types_of(key, schema)
            if self.has_cdata and (quoted := _CDATA.fullmatch(value)):
                value = quoted[1]
                kind = "string"
            if kind in ("true", "string"):  # the format says that it is a string
                allowed = allowed if allowed and "string" not in allowed else {"string"}
            elif kind and allowed != {"string"}:
                allowed -= {"string"}
            arguments[key] = typed(value, allowed)
            at = end.end()
        return arguments, at

    def _end_of_value(self, text: str, start: int, schema: Any) -> re.Match[str]:
        """A value may quote the format's own tags, so a closer counts only where the call can go on from it."""
        depth = 0
        at = start
        keys = properties(schema)
        last: re.Match[str] | None = None
        unknown: re.Match[str] | None = None  # the end, if an opener in the value turns out to be mere text
        is_known = False
        for closer in self.closer.finditer(text, start):
            if last and self.start.search(text, last.end(), closer.start()):
                break
            inner = [found["key"] for found in self.opener.finditer(text, at, closer.start())]
            if last and inner:
                break
            depth = depth + len(inner)
            at = closer.end()
            is_known = is_known or any(key in keys for key in inner)
            after = skip_space(text, at)
            goes_on = self.opener.match(text, after)
            ends = after == len(text) or self.ending.match(text, after)
            if depth:
                depth -= 1
                if (goes_on or ends) and not is_known:
                    unknown = unknown or closer
            elif goes_on:
                return closer
            elif ends:
                last = closer  # unless a stray closer follows, which shows that this one was quoted
        if not (end := last or unknown):
            raise ValueError("a value is not closed")
        return end
