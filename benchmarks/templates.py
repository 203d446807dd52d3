"""Public chat templates behind the proxy: is each reply read back whole, and is each prompt the template's own?

The model is a stand-in that writes what the template would for a given message. The tokenizer is one too: a token for
each byte, and one for each marker that the template writes. Templates are not part of this project, so name folders
that hold them, such as trl/chat_templates and llama.cpp's models/templates.
"""

import argparse
import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tim_plugin.errors import TimError
from tim_plugin.proxy.api.openai_chat import ChatRequest
from tim_plugin.proxy.chat.rehearsal import KEPT_OPENING, UNKNOWN_TAGS, load_template
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.session import Session, Settings
from tim_plugin.remote.protocol import Answer, Query

SAME, OPENING, REFUSED, DIFFERS = "the same tokens", "the same but for a reply's opening", "refused", "differs"
_BAR = "\uff5c"
_MARKER = re.compile(
    rf"<\|[^<>\s]*\|?>|<[\w:|]+\|>|<{_BAR}[^<>\s]*{_BAR}>|\[/?[A-Z_]{{4,}}\]|</?(?:tool_call|think|assistant)>"
    r"|<(?:seed:[be]os|SPECIAL_\d+|sep|\w+_of_\w+)>|\[e~\[|\]~b\]"
)
# What the models' own generation configs list. Those with a plain end-of-turn token leave it to the proxy to find.
_STOPS = (
    "<|observation|> <|user|> <|eom_id|> <|eot_id|> <|return|> <|call|> <|eot|> <|calls|> <|tools_suffix|> <turn|> "
    "<|tool_response> <|assistant_end|> <|END_OF_TURN_TOKEN|> <|end_of_msg|> <|content_model_end_sampling|>"
)
# LFM2's tokenizer has these, which its first templates do not write.
_UNWRITTEN = {"List of tools: ": ["<|tool_call_start|>", "<|tool_call_end|>"]}
_PROPERTIES = {
    "exact": {"type": "boolean", "description": "Whole words."},
    "limit": {"type": "integer", "description": "How many."},
    "query": {"type": "string", "description": "What to find."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Where."},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["query"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks things up.", "parameters": _SCHEMA}}
    for name in ("find", "find_more")
]
_CALLS: list[list[tuple[str, dict[str, object]]]] = [
    [("find", {"exact": True, "limit": 3, "query": "owls", "tags": ["a"]})],
    [("find_more", {"query": "3.10"}), ("find", {"limit": 0, "query": 'naïve 日本語, a <b> {c} (d) "e"'})],
    [("find", {"exact": False, "query": "two\nlines", "tags": []})],
]
_THOUGHT = "Let me think."
Message = dict[str, Any]


class Outcome(NamedTuple):
    """`has_tools` tells whether the template lists tools or writes calls, and so whether the trial had any."""

    has_tools: bool
    result: str
    reason: str = ""


def stand_in(source: str) -> tuple[PreTrainedTokenizerFast, list[int]]:
    """A tokenizer for the template, and the model's stop ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    text = source
    with suppress(Exception):  # some put their markers together from parts
        text += _render(tokenizer, [{"role": role, "content": "x"} for role in ("user", "assistant", "user")], [])
    markers = {
        marker for marker in _MARKER.findall(text) if marker.isprintable() and not set(marker) & set("{}'+~") - set("~")
    }
    tokenizer.add_tokens(sorted(markers.union(*(tokens for sign, tokens in _UNWRITTEN.items() if sign in source))))
    stops = [
        stop for stop in _STOPS.split() if stop in markers and (stop != "<|user|>" or "<|observation|>" in markers)
    ]
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)


def _render(tokenizer: Any, messages: Sequence[Message], tools: Any, asks: bool = True) -> str:
    if "missing a thinking field" in tokenizer.chat_template:
        messages = [{"reasoning_content": ""} | message for message in messages]
    return tokenizer.apply_chat_template(
        list(messages), tools=tools or None, add_generation_prompt=asks, tokenize=False
    )


class Conversation:
    """`_own` is the conversation as the template gets it with no proxy between, and `_sent` as an agent sends it."""

    def __init__(self, tokenizer: Any, template: Template, tools: list[Any], reasons: bool) -> None:
        self._tokenizer, self._template, self._tools, self._reasons = tokenizer, template, tools, reasons
        self._session = Session(template, self, Settings(1 << 20))
        self._own: list[Message] = []
        self._sent: list[Message] = []
        self._reply = self._prompt = ""
        self.is_same = True
        asking, silent = (_render(tokenizer, [{"role": "user", "content": "x"}], tools, asks) for asks in (True, False))
        self._header = template.think.split_opening(asking.removeprefix(silent))[0]

    async def generate(self, query: Query) -> Answer:
        self._prompt = self._tokenizer.decode(query.prompt_ids)
        if self._tokenizer.encode(self._prompt) != query.prompt_ids:
            raise AssertionError("a marker is encoded as text")
        ids = self._tokenizer.encode(self._reply)
        return Answer(ids, [-1.0] * len(ids), "stop")

    async def run(self) -> None:
        if self._tools and self._template.tool_style and not self._template.tool_style.lists_tools:
            self._own.append({"role": "system", "content": json.dumps(self._tools)})
            self._sent.append(self._own[-1])
        for question in range(3):
            self._own.append({"role": "user", "content": f"Question{question}"})
            self._sent.append(self._own[-1])
            for step, calls in enumerate(_CALLS[2 * question : 2 * question + 2] if self._tools else ()):
                await self._turn("I will look." * step, calls)
            await self._turn(f"Answer {question}: naïve\n\n- yes", [])

    async def _turn(self, content: str, calls: list[tuple[str, dict[str, object]]]) -> None:
        template, style, anchor = self._template, self._template.tool_style, self._own[-1]["content"]
        expected = _render(self._tokenizer, self._own, self._tools)
        first = sum(message["role"] == "tool" for message in self._own)
        listed = [(f"call{at:05}", *call) for at, call in enumerate(calls, first)]
        if style and style.writer.names_in_ids:
            listed = [(f"functions.{name}:{at}", name, values) for at, (name, values) in enumerate(calls, first)]
        for kept, text, thought in self._variants(len(calls), content):
            message: Message = style.writer.message(text, listed[:kept]) if style and calls else {"content": text}
            message = {
                "role": "assistant",
                **message,
                **dict.fromkeys(["reasoning_content", "thinking"] * thought, _THOUGHT),
            }
            results = [
                {"role": "tool", "content": f"Result{at}", "tool_call_id": each[0]}
                for at, each in enumerate(listed[:kept], first)
            ]
            try:
                self._reply = self._written(expected.rpartition(anchor)[2], anchor, message, results)
            except Exception:  # the template takes no such message
                continue
            has_all = all(
                part in self._reply
                for part in (text, _THOUGHT * thought, *(str(c[1]["query"])[:3] for c in calls[:kept]))
            )
            if has_all and not (text and calls and not thought and template.think.open + text in self._reply):
                break
        else:
            raise AssertionError("the template writes no such turn after its own generation prompt")

        request, ask = ChatRequest.read(
            json.dumps({"messages": self._sent, "tools": self._tools}).encode(), self._session
        )
        (turn,) = await self._session.complete(ask)
        self._compare(expected)
        answer = request.answer("", [turn], template)["choices"][0]["message"]
        read = [
            (call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in answer.get("tool_calls", ())
        ]
        got = (
            (answer["content"] or "").strip(),
            answer.get("reasoning_content") or "",
            json.dumps(read, sort_keys=True),
        )
        if got != (text, _THOUGHT * thought, json.dumps(calls[:kept], sort_keys=True)):
            raise AssertionError(f"{self._reply!r} was read as {got}")
        self._sent.append(answer)
        self._own.append(message)
        for result, call, written in zip(results, answer.get("tool_calls", ()), turn.reply.calls, strict=True):
            self._sent.append(result | {"tool_call_id": call["id"]})
            self._own.append(result | {"tool_call_id": written.id or call["id"]})
        for call, result in zip(
            message.get("tool_calls", ()), self._own[len(self._own) - len(results) :], strict=False
        ):
            call["id"] = result["tool_call_id"]

    def _variants(self, calls: int, content: str) -> Iterator[tuple[int, str, bool]]:
        """How many calls, which text and whether reasoning: the fullest message first."""
        for kept in range(calls, min(calls, 1) - 1, -1):
            for text in [content, ""] if calls else [content]:
                for thought in [True, False][not self._reasons :]:
                    yield kept, text, thought

    def _written(self, prompt: str, anchor: str, message: Message, results: list[Message]) -> str:
        """What the template writes for the message after `prompt`, the end of its own generation prompt."""
        think, stops = self._template.think, self._tokenizer.convert_ids_to_tokens(list(self._template.stop_ids))
        last, going_on = (
            _render(self._tokenizer, [*self._own, message, *after], self._tools, bool(after)).rpartition(anchor)[2]
            for after in ([], results or [{"role": "user", "content": "Next"}])
        )
        whole = going_on if results else last  # an answer loses its reasoning once a question follows
        start = prompt if whole.startswith(prompt) else think.split_opening(prompt)[0]
        # After a tool's result, some leave out the header when they ask for a turn, and some once it is past.
        text = whole.removeprefix(start if whole.startswith(start) else prompt.removesuffix(self._header))
        if text == whole and self._header in whole:  # it closes the result with other spaces once a turn follows
            text = whole.partition(self._header)[2].lstrip()
        text = text.removeprefix(self._header)
        if start != prompt:
            text = think.skip_opening(text)
            if not think.is_open(prompt) and _THOUGHT in text:
                raise ValueError("the prompt has closed the reasoning")
        if think.is_open(prompt) and not re.match(rf"\s*({_THOUGHT})?\s*{re.escape(think.close)}", text):
            text = think.close + text
        stop = re.compile("|".join(map(re.escape, stops)))
        if end := stop.search(text):
            return text[: end.end()]
        end = re.search(rf"\s*({stop.pattern})", going_on)
        return text.rstrip() + (end[0] if end else "")

    def _compare(self, expected: str) -> None:
        self.is_same &= self._prompt == expected
        think = self._template.think
        layout = rf"{re.escape(think.close)}|{re.escape(think.open)}|\s"
        ours, theirs = (re.sub(layout, "", text) for text in (self._prompt, expected))
        if ours != theirs:
            at = max(next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0) - 30, 0)
            raise AssertionError(f"{ours[at : at + 120]!r} for {theirs[at : at + 120]!r}")


def try_template(source: str) -> Outcome:
    tokenizer, stop_ids = stand_in(source)
    has_tools = False
    for content, arguments in product(("", None), ({}, "{}")):
        call = {"id": "call00000", "type": "function", "function": {"name": "find_more", "arguments": arguments}}
        said: list[Message] = [
            {"role": "user", "content": "x"},
            {"role": "assistant", "content": content, "tool_calls": [call]},
        ]
        for messages in (said[:1], said):
            with suppress(Exception):
                has_tools |= "find_more" in _render(tokenizer, messages, TOOLS)
    try:
        template, notes = load_template(tokenizer, stop_ids)
    except TimError as error:
        return Outcome(has_tools, REFUSED, str(error))
    if has_tools and not template.tool_style:
        return Outcome(True, REFUSED, f"tools: {template.no_tools}")
    is_same = True
    for reasons in [False] if UNKNOWN_TAGS in notes else [False, True]:
        conversation = Conversation(tokenizer, template, TOOLS if has_tools else [], reasons)
        try:
            asyncio.run(conversation.run())
        except (AssertionError, ApiError) as error:
            return Outcome(has_tools, DIFFERS, str(error))
        is_same &= conversation.is_same
    if not (is_same or KEPT_OPENING in notes):
        return Outcome(has_tools, DIFFERS, "in think tags or spaces, which start-up does not say")
    return Outcome(has_tools, SAME if is_same else OPENING)


def sweep(folders: Sequence[Path]) -> dict[str, Outcome]:
    """TRL's own variants for training are left out, and a template that stands twice counts once."""
    sources: dict[str, str] = {}
    for path in (path for folder in folders for path in sorted(folder.glob("*.jinja"))):
        if not path.stem.endswith("_training"):
            sources.setdefault(path.read_text("utf-8").strip(), path.stem)
    return {name: try_template(source) for source, name in sources.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    outcomes = sweep(parser.parse_args().folders)
    for name, outcome in outcomes.items():
        print(f"{name}: {'tools' if outcome.has_tools else 'no tools'}, {outcome.result}. {outcome.reason[:400]}")
    counts = Counter(outcome[:2] for outcome in outcomes.values())
    rows = [(result, counts[True, result], counts[False, result]) for result in (SAME, OPENING, REFUSED, DIFFERS)]
    print(tabulate(rows, ["", "with tools", "without"], "github"))


if __name__ == "__main__":
    main()
