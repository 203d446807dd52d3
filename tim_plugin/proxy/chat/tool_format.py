"""Reads tool calls in the form in which the model's chat template writes them.

The form is learnt by rendering a made-up call, and is accepted only if that call can be read back.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from pydantic_core import from_json

from tim_plugin.proxy.errors import ApiError

_NAME, _ARGUMENTS = "trial_tool", {"first_key": "first_value", "second_key": "second_value"}
_SCHEMA = {"type": "object", "properties": {key: {"type": "string", "description": key} for key in _ARGUMENTS}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A trial.", "parameters": _SCHEMA}}
_QUESTION, _CALL = {"role": "user", "content": "TrialQuestion"}, ("a1b2c3d4e", _NAME, _ARGUMENTS)
_TAG = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")
_JSON_START = re.compile(r"[{\[]")
_JSON = json.JSONDecoder()
# As a template spells them, and so a model.
_LITERALS = {"True": True, "False": False, "None": None}
_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, object]


@dataclass(frozen=True)
class ToolFormat:
    """How calls are spelled.

    Attributes:
        opener: starts the calls. If empty, a reply that calls a tool is nothing but JSON.
        name: finds each call's name. None where a call is one JSON object, name included.
        pair: finds an argument's key and value. None where the arguments are JSON.
        writes_calls: whether the template renders `tool_calls` at all.
        text_arguments, no_content: how the template wants a message with calls.
        stand_in: the text of the made-up call, if the template writes tool results otherwise after a message with
            no call. Replies are then rendered with that call, which is taken out again.
        closer: the tag after a call's last pair.
    """

    opener: str
    name: re.Pattern[str] | None = None
    pair: re.Pattern[str] | None = None
    writes_calls: bool = True
    text_arguments: bool = False
    no_content: str | None = ""
    stand_in: str = ""
    closer: str = ""

    def read(self, text: str, schemas: Mapping[str, object]) -> tuple[int, list[Call]]:
        """Where the calls in `text` start, and the calls. There are none if any is malformed."""
        start = text.find(self.opener)
        if start < 0:
            return len(text), []
        try:
            if self.name:
                calls = list(self._named_calls(text[start:], schemas))
            else:
                calls = list(self._json_calls(text[start:], schemas))
            # Python's parser takes what a client's does not: NaN, lone surrogates and any depth.
            from_json(json.dumps(calls), allow_inf_nan=False)
        except (ValueError, RecursionError):
            calls = []
        return (start, calls) if calls else (len(text), [])

    def message(self, content: str, calls: Sequence[tuple[str, str, object]]) -> dict[str, object]:
        """An assistant message for the template, from (id, name, arguments) triples."""
        if not self.writes_calls:
            listed = [{"name": name, "arguments": arguments} for _, name, arguments in calls]
            return {"role": "assistant", "content": content + self.opener + json.dumps(listed, ensure_ascii=False)}
        written = []
        for identity, name, arguments in calls:
            if self.text_arguments and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            written.append({"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}})
        return {"role": "assistant", "content": content or self.no_content, "tool_calls": written}

    def placeholder(self, content: str) -> dict[str, object]:
        """A message for the template in place of one with calls. Remove `stand_in` from the rendered text."""
        return self.message(content, [_CALL]) if self.stand_in else {"role": "assistant", "content": content}

    def _json_calls(self, text: str, schemas: Mapping[str, object]) -> Iterator[Call]:
        position = 0
        while position < len(text) and (found := text.find(self.opener, position)) >= 0:
            rest = text[found + len(self.opener) :].lstrip(" \n\t;,")
            if not self.opener:  # Llama may lead with a special token
                rest = rest[tag.end() :].lstrip() if (tag := _TAG.match(rest)) else rest
            value, end = _JSON.raw_decode(rest)
            for call in value if isinstance(value, list) else [value]:
                if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                    raise ValueError("not a call")
                arguments = call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                # With no opener, only the name tells a call from an answer in JSON.
                if not isinstance(arguments, dict) or not (self.opener or call["name"] in schemas):
                    raise ValueError("not a call")
                yield Call(call["name"], arguments)
            position = len(text) - len(rest[end:].lstrip())

    def _named_calls(self, text: str, schemas: Mapping[str, object]) -> Iterator[Call]:
        assert self.name
        position = 0
        while found := self.name.search(text, position):
            if self.pair:
                following = self.name.search(text, found.end())
                position = following.start() if following else len(text)
                pairs = list(self.pair.finditer(text, found.end(), position))
                rest = text[(pairs[-1] if pairs else found).end() : position]
                # A stop string may have taken the closer, but nothing before it.
                if self.closer not in rest and (rest.strip() or not (pairs or found[1] in schemas)):
                    raise ValueError("cut short")
                yield Call(found[1], {pair[1]: _typed(pair[2], schemas.get(found[1]), pair[1]) for pair in pairs})
            else:
                arguments, position = _JSON.raw_decode(text, text.index("{", found.end()))
                yield Call(found[1], arguments)


def learn_tool_format(render: Callable[..., str], added_tokens: Sequence[str]) -> ToolFormat | None:
    """None if the template does not show the model its tools, or writes calls that cannot be read."""
    try:
        prompt = render([_QUESTION], [_TOOL])
        answered = render([_QUESTION, {"role": "assistant", "content": "TrialAnswer"}], [_TOOL], False)
    except ApiError:
        return None
    if _NAME not in prompt:
        return None
    before, _, closing = answered.partition("TrialAnswer")
    ignores_calls = True
    for text_arguments, no_content in product((False, True), ("", None)):
        writer = ToolFormat("", text_arguments=text_arguments, no_content=no_content)
        try:
            text = render([_QUESTION, writer.message("", [_CALL])], [_TOOL], False)
        except ApiError:
            continue
        if text.count(_NAME) > before.count(_NAME):
            ignores_calls = False
            text = text.removeprefix(before)
            # Where turns end with a tag, the last one is no part of a reply's text.
            ending = [tag.start() for tag in _TAG.finditer(text) if not text[tag.end() :].strip()]
            text = text[: ending[0] if ending and closing.strip() else None].strip()
            form = _guess(text, writer)
            if form and form.read(text, {_NAME: _SCHEMA})[1] == [Call(_NAME, _ARGUMENTS)]:
                return _with_stand_in(form, text, render)
    # Some templates only tell the model, in words, to answer with a token and then JSON.
    openers = [token for token in added_tokens if token in prompt and re.search("(tool|function).?call", token, re.I)]
    return ToolFormat(openers[0], writes_calls=False) if openers and ignores_calls else None


def _with_stand_in(form: ToolFormat, call: str, render: Callable[..., str]) -> ToolFormat:
    def rendered(candidate: ToolFormat) -> str:
        turn = [candidate.placeholder("TrialAnswer"), {"role": "tool", "content": "1", "tool_call_id": _CALL[0]}]
        try:
            return "".join(render([_QUESTION, *turn, *turn], [_TOOL]).replace(call, "").split())
        except ApiError:
            return ""

    faithful = replace(form, stand_in=call)
    text = rendered(faithful)
    usable = text.count("TrialAnswer") == 2 and _NAME not in text.partition("TrialAnswer")[2]
    return faithful if usable and text != rendered(form) else form


def _guess(text: str, writer: ToolFormat) -> ToolFormat | None:
    lead, _, rest = text.partition(_NAME)
    tag = _TAG.match(lead)
    if "{" in lead:
        start = _JSON_START.search(lead, tag.end() if tag else 0)
        return replace(writer, opener=lead[: start.start()].strip()) if start else None
    if not lead.strip():
        return None
    form = replace(writer, opener=tag[0] if tag else lead.strip(), name=re.compile(_from_tag(lead) + r"([\w.-]+)"))
    if '"first_key"' in rest and "{" in rest:
        return form
    pieces = re.fullmatch("(.*?)first_key(.*?)first_value(.*?)second_key.*", rest, re.S)
    closer = pieces and _TAG.search(pieces[3])
    if not pieces or not closer:
        return None
    # A newline around a value is layout; further whitespace belongs to the value.
    between, after = (re.escape(piece).replace("\\\n", "\n?") for piece in (pieces[2], pieces[3][: closer.end()]))
    pair = re.compile(f"{_from_tag(pieces[1])}([^<>\n]+?){between}(.*?){after}", re.S)
    closers = _TAG.findall(rest.partition("second_value")[2])
    return replace(form, pair=pair, closer="".join(closers[1:2]))


def _from_tag(text: str) -> str:
    """A pattern for `text` from the start of its last tag."""
    return re.escape(text[max(text.rfind("<"), text.rfind("["), 0) :].strip()) + r"\s*"


def _typed(value: str, schema: Any, key: str) -> object:
    """Tags carry only text, so the tool's schema says whether 7 is a number."""
    try:
        own = schema["properties"][key]
        listed = [option.get("type") for option in (own, *own.get("anyOf", ()), *own.get("oneOf", ()))]
        allowed = {name for each in listed for name in (each if isinstance(each, list) else [each])}
    except (LookupError, TypeError, AttributeError):
        allowed = set()
    if value in _LITERALS and allowed & _TYPES[type(_LITERALS[value])]:
        return _LITERALS[value]
    try:
        parsed = value if allowed == {"string"} else json.loads(value)
    except ValueError:
        return value
    return value if "string" in allowed and not allowed & _TYPES.get(type(parsed), set()) else parsed
