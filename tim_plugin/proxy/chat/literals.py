"""Values as templates spell them, and so models: in JSON, as Python does, or with a token for the quotation mark."""

import json
import re
from contextlib import suppress

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SPACE = re.compile(r"\s*")
_BARE = re.compile(r"[^\s,:=()\[\]{}]+")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrtbf\\'\"])")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
# Some templates escape nothing, so a quotation mark ends a string only where a value can end.
_STRINGS = {mark: re.compile(rf"((?:\\.|[^\\])*?){mark}(?=\s*(?:[,:)\]}}]|\Z))", re.S) for mark in "'\""}
_RAW_STRINGS = {mark: re.compile(rf"(.*?){mark}(?=, ?[\w-]+=|\))", re.S) for mark in "'\""}


class Literals:
    """Reads from `text[at:]`, and raises ValueError at what is no value. `quote` encloses a string as it is."""

    def __init__(self, text: str, at: int = 0, quote: str = "") -> None:
        self._text = text
        self.at = at
        self._quote = quote

    def value(self, raw: bool = False) -> object:
        """With `raw`, a backslash in a string is a backslash."""
        if (string := self._string(raw)) is not None:
            return string
        if self._take("["):
            items: list[object] = []
            while self._has_more("]", bool(items)):
                items.append(self.value())
            return items
        if self._text.startswith("{", self.at):
            return self.members()
        word = self._word()
        return _WORDS[word] if word in _WORDS else json.loads(word)

    def members(self, raw: bool = False) -> dict[str, object]:
        """Reads `{key: value, ...}` or `(key=value, ...)`."""
        if not (bracket := self._take("{") or self._take("(")):
            raise ValueError("no bracket")
        members: dict[str, object] = {}
        while self._has_more(_CLOSERS[bracket], bool(members)):
            key = self._string(False) or self._word()
            if key in members or not (self._take(":") or self._take("=")):
                raise ValueError("no member")
            members[key] = self.value(raw)
        return members

    def _take(self, sign: str) -> str:
        self.at = _SPACE.match(self._text, self.at).end()  # type: ignore[union-attr]
        if not self._text.startswith(sign, self.at):
            return ""
        self.at += len(sign)
        return sign

    def _has_more(self, closer: str, needs_comma: bool) -> bool:
        separated = not needs_comma or self._take(",")
        if self._take(closer):
            return False
        if not separated:
            raise ValueError("no comma")
        return True

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self.at)):
            raise ValueError("no value")
        self.at = match.end()
        return match

    def _word(self) -> str:
        return self._match(_BARE)[0]

    def _string(self, raw: bool) -> str | None:
        if self._quote and self._take(self._quote):
            return self._match(re.compile(rf"(.*?){re.escape(self._quote)}(?=\s*[,:\]}}])", re.S))[1]
        if not (mark := self._take('"') or self._take("'")):
            return None
        if raw:
            return self._match(_RAW_STRINGS[mark])[1]
        body = self._match(_STRINGS[mark])[1]
        with suppress(ValueError):
            return json.loads(f'"{body}"', strict=False)
        return _ESCAPE.sub(_unescape, body)


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, code)


def parse_literal(text: str) -> object:
    """Returns the value that is the whole of `text`."""
    reader = Literals(text)
    value = reader.value()
    if text[reader.at :].strip():
        raise ValueError("text after the value")
    return value
