"""How a chat template writes tool calls, learnt from the text of a made-up one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tim_plugin.proxy.chat.arguments import JSON, Arguments, BracketArguments, JsonArguments, TagArguments
from tim_plugin.proxy.chat.codec import common_start
from tim_plugin.proxy.chat.literals import Literals
from tim_plugin.proxy.chat.reasoning import Think
from tim_plugin.proxy.chat.tool_format import CallReader, NamedReader, ObjectReader

NAME = "trial_tool"
ID = "a1b2c3d4e"
FIRST = "first_value"
SECOND = "second_value"
ARGUMENTS = {"first_key": FIRST, "second_key": SECOND}
_SCHEMA = {"type": "object", "properties": {key: {"type": "string", "description": key} for key in ARGUMENTS}}
TOOL = {"type": "function", "function": {"name": NAME, "description": "A trial.", "parameters": _SCHEMA}}
PLAIN = re.compile(r"[\w.:-]{1,128}")

_TAG = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")
_ATOM = re.compile(rf"functions\.{NAME}:\d+|{NAME}|{ID[:-1]}\w|\b\d+\b|\s+|\w+?(?={NAME})|\w+|.", re.S)
_NAME = r"[\w.-]{1,128}"
# gpt-oss names the tool before or after the channel, although its template knows only one order.
_HARMONY = re.compile(
    rf"(?:<\|channel\|>\w+ ?)?to=functions\.(?P<name>{_NAME})"
    r"(?:<\|channel\|>|<\|constrain\|>|[\w ]){0,64}<\|message\|>"
)


@dataclass(frozen=True)
class Writer:
    """Describes how the template wants a message with calls.

    Attributes:
        text_arguments: as JSON text, and not as a mapping.
        no_content: in place of an empty text.
        names_in_ids: it writes only a call's id, which holds the name, as in `functions.NAME:0`.
        in_text: if it ignores calls, the two tags between which they go in the message's text.
    """

    text_arguments: bool = False
    no_content: str | None = ""
    names_in_ids: bool = False
    in_text: tuple[str, str] | None = None

    def message(self, content: str, calls: Sequence[tuple[str, str, object]]) -> dict[str, object]:
        """Returns an assistant message, from (id, name, arguments) triples."""
        if self.in_text:
            return {"role": "assistant", "content": content + self._spell(calls, *self.in_text)}
        written = []
        for identity, name, arguments in calls:
            if self.text_arguments and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            written.append({"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}})
        return {"role": "assistant", "content": content or self.no_content, "tool_calls": written}

    def trial_id(self, name: str, index: int = 0) -> str:
        if self.names_in_ids:
            return f"functions.{name}:{index}"
        return f"{ID[:-1]}{index}"

    def _spell(self, calls: Sequence[tuple[str, str, object]], opener: str, closer: str) -> str:
        if opener.endswith("start|>"):  # LFM2 calls as Python does
            listed = []
            for _, name, arguments in calls:
                pairs = arguments.items() if isinstance(arguments, dict) else ()
                listed.append(f"{name}({', '.join(f'{k}={json.dumps(v, ensure_ascii=False)}' for k, v in pairs)})")
            return f"{opener}[{', '.join(listed)}]{closer}"
        objects = [json.dumps({"name": name, "arguments": value}, ensure_ascii=False) for _, name, value in calls]
        if closer:
            return "\n".join(f"{opener}\n{call}\n{closer}" for call in objects)
        return f"{opener}[{', '.join(objects)}]"


class Specimens(NamedTuple):
    """What a model would write, up to its stop token.

    Attributes:
        one, two: for so many calls. `two` is empty if the template takes no two.
        before_text, after_text: around a text that a call follows. Empty if the template writes no such text.
        odd: for a call with the value `<\\>`.
    """

    one: str
    two: str
    before_text: str
    after_text: str
    odd: str


@dataclass(frozen=True)
class ToolStyle:
    """Attributes:
    lead, trail: what the template writes before the first value of a message's calls, and after the last.
    text_frame: what it writes before a text that calls follow, and between the two. None if it drops the text.
    is_parallel: whether a message may hold several calls.
    has_json: whether the arguments are one JSON object.
    takes_any_id: false if it insists on the form of a call's id.
    lists_tools: false if it leaves that to the system message.
    """

    writer: Writer
    reader: CallReader
    lead: re.Pattern[str]
    trail: re.Pattern[str]
    text_frame: tuple[str, str] | None
    is_parallel: bool
    has_json: bool
    takes_any_id: bool = True
    lists_tools: bool = True


def derive_style(writer: Writer, specimens: Specimens, think: Think) -> ToolStyle:
    """Raises ValueError at a form that it does not know."""
    one, two, before_text, after_text, odd = specimens
    start, end, arguments = _find_arguments(one, odd)
    head = one[:start]
    bridge = ""
    if after_text:
        longer = after_text[: len(after_text) - len(one) + start].lstrip()
        if longer.endswith(head):
            bridge = longer.removesuffix(head).strip()
        elif head.endswith(longer) and NAME in longer:
            head = think.skip_opening(longer)
            bridge = longer.removesuffix(head).strip()
    reader: CallReader
    if isinstance(arguments, JsonArguments) and "{" in head.partition(NAME)[0]:
        tag = _TAG.match(head)
        opens = min(at for sign in "{[" if (at := head.find(sign, tag.end() if tag else 0)) >= 0)
        closes = JSON.raw_decode(one, start - len(head) + opens)[1]
        reader = ObjectReader(head[:opens].strip(), one[closes:].rstrip())
    else:
        between = ""
        if two.count(FIRST) == 2:
            second = two.rindex(one[start : one.index(FIRST)])
            between = two[two.index(one[start:end]) + end - start : second]
        reader = _named_reader(head, between, one[end:], arguments)
    trails = sorted({text.rpartition(SECOND)[2] for text in (one, two) if text}, key=len, reverse=True)
    return ToolStyle(
        writer,
        reader,
        re.compile(_pattern(one.partition(FIRST)[0], groups=False) + r"\s*\Z"),
        re.compile(
            "|".join(rf"\s*{_pattern(trail, groups=False)}" + r"\s*" * trail[-1:].isspace() for trail in trails)
        ),
        (before_text, bridge) if after_text else None,
        is_parallel=bool(two),
        has_json=isinstance(arguments, JsonArguments),
    )


class _Tags(NamedTuple):
    opener: re.Pattern[str]
    closer: re.Pattern[str]
    has_cdata: bool


def _find_arguments(text: str, odd: str) -> tuple[int, int, Arguments | _Tags]:
    """Returns where the trial's arguments start and end, and how they are spelled."""
    try:
        if found := re.search(r'\{\s*"first_key"', text):
            return found.start(), JSON.raw_decode(text, found.start())[1], JsonArguments()
        if found := re.search(rf"[({{]first_key[=:](\S+?){FIRST}", text):
            quote = "" if found[1] in "'\"" else found[1]
            (reader := Literals(text, found.start(), quote)).members()
            return found.start(), reader.at, BracketArguments(quote, raw="<\\>" in odd)
    except ValueError:
        pass
    pieces = re.search(rf"first_key(.*?){FIRST}(.*?)(<[^<]*)second_key\1{SECOND}", text, re.S)
    if not pieces or not pieces[2].strip() or "first_key" in pieces[2]:
        raise ValueError("the arguments are neither JSON, nor in brackets, nor in plain tags")
    middle = pieces[1]
    closer = pieces[2].rstrip()
    opener = pieces[3]
    # A newline around a value is layout; further whitespace belongs to the value.
    before = re.sub(r'"(true|string)"', '"(?P<kind>[a-z]+)"', _pattern(middle)) + r"\n?" * middle.endswith("\n")
    tags = _Tags(
        re.compile(rf'{re.escape(opener)}(?P<key>[^<>"\n]{{1,256}}?){before}'),
        re.compile(r"\n?" * closer.startswith("\n") + re.escape(closer.removeprefix("\n"))),
        "<![CDATA[" in odd,
    )
    return pieces.start() - len(opener), pieces.end() + len(closer), tags


def _named_reader(head: str, between: str, closing: str, arguments: Arguments | _Tags) -> NamedReader:
    if NAME not in head:
        raise ValueError("the arguments have no name before them")
    first = _HARMONY if _HARMONY.search(head) else re.compile(_pattern(head))
    further = re.compile(_pattern(between)) if NAME in between else None
    ending = re.compile(_pattern(closing, groups=False))
    if isinstance(arguments, _Tags):
        shared = common_start(closing.strip(), between.strip() or closing.strip())
        after = re.compile(_pattern(shared[: shared.find(">") + 1], groups=False))
        arguments = TagArguments(*arguments, after, re.compile(_pattern(head[head.rfind("<", 0, head.rindex(NAME)) :])))
    return NamedReader(first, further, ending, closing.rstrip(), arguments, is_marked=head.strip() != NAME)


def _pattern(text: str, groups: bool = True) -> str:
    """Returns a pattern for `text` with any name, id and index, and with any whitespace where it has some or a tag
    begins.
    """
    parts = list[str]()
    named = set() if groups else {"name", "id"}

    def group(label: str, pattern: str) -> str:
        is_new = label not in named
        named.add(label)
        return f"(?P<{label}>{pattern})" if is_new else pattern

    for atom in _ATOM.findall(text.strip()):
        if atom == NAME:
            parts.append(r"\s*" * bool(parts and parts[-1] == ">") + group("name", _NAME))
        elif NAME in atom:
            parts.append(r"\s*" * bool(parts) + group("id", rf"(?:functions\.)?{group('name', _NAME)}:\d+"))
        elif atom.startswith(ID[:-1]):
            parts.append(group("id", PLAIN.pattern))
        elif atom.isdecimal():
            parts.append(r"\d+")
        elif atom.isspace():
            parts.append(r"\s*")
        else:
            parts.append(r"\s*<" if atom == "<" and parts and parts[-1] != r"\s*" else re.escape(atom))
    return "".join(parts)
