"""At start-up, holds a conversation with a model that writes just what the template does, and compares the prompts."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tim_plugin.errors import TimError
from tim_plugin.hf.types import Tokenizer
from tim_plugin.proxy.chat.codec import BREAK, Codec, shared_items
from tim_plugin.proxy.chat.echoes import EchoSource
from tim_plugin.proxy.chat.history import ChatHistory
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.prompt import Prompt
from tim_plugin.proxy.chat.reply import Reply, read_reply
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tools import Tools
from tim_plugin.proxy.chat.trials import ANSWER, ANSWERED, ASKED, RESULT
from tim_plugin.proxy.errors import ApiError

_ARGUMENTS = {"exact": True, "limit": 3, "query": "3.10", "tags": ["a b", 2]}
_TYPES = {"exact": "boolean", "limit": "integer", "query": "string", "tags": "array"}
_SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()}}
_SCHEMA["properties"]["tags"]["items"] = {"type": "string"}  # type: ignore[index]
_TOOL = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": _SCHEMA}}
# Above every token id.
_LETTERS = 1 << 31
_THOUGHT = "TrialThought"
KEPT_OPENING = "a past reply keeps the think tags and spaces that it was sampled with, where the template has others"
UNKNOWN_TAGS = (
    "its tags for reasoning are not known, so reasoning comes back as a part of the text, and stays in context"
)
NO_END = "it has no token that ends a turn, so a reply's end-of-sequence token stays in context"


def load_template(
    tokenizer: Tokenizer, stop_ids: Collection[int] = (), options: Mapping[str, object] | None = None
) -> tuple[Template, list[str]]:
    """Returns the template, and how the prompts will differ from its own.

    Any other difference refuses it, or its tools.
    """
    template = Template(tokenizer, stop_ids, options)
    spelled = copy.copy(template)
    spelled.codec = _Letters(template.codec)
    if template.reasons and template.reasoning_field:
        thoughts = ["", _THOUGHT]
    else:
        thoughts = [""]
    try:
        exact = [_Rehearsal(spelled, [], thought).run() for thought in thoughts]
    except (TimError, ApiError) as error:
        raise TimError(f"the chat template cannot be used: {error}. Pass another with --chat-template") from None
    if template.tool_style:
        try:
            exact += [_Rehearsal(spelled, [_TOOL], thought).run() for thought in thoughts]
        except (TimError, ApiError) as error:
            template.tool_style = None
            template.no_tools = str(error).rstrip(".")
    applies = {
        KEPT_OPENING: not all(exact),
        UNKNOWN_TAGS: template.reasoning_field and not template.reasons,
        NO_END: not template.trials.stop_after([ANSWERED, ASKED]),
    }
    return template, [note for note, is_true in applies.items() if is_true]


class _Letters(Codec):
    """A token for each letter, since the model's own tokenizer may not know the trial's words."""

    def __init__(self, codec: Codec) -> None:
        vars(self).update(vars(codec))
        self._texts = {index: text for text, index in self.added.items()}

    def encode(self, text: str, starts_prompt: bool = False) -> tuple[int, ...]:
        pieces = re.findall(f"(?s){BREAK}|{self.marker.pattern}|.", text)
        return tuple(
            self.added[piece] if piece in self.added else _LETTERS + ord(piece) for piece in pieces if piece != BREAK
        )

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._texts[index] if index < _LETTERS else chr(index - _LETTERS) for index in ids)


class _Rehearsal:
    """The model reasons `thought` wherever the template has a place for it."""

    def __init__(self, template: Template, tools: list[dict[str, Any]], thought: str) -> None:
        self._template = template
        self._tools = tools
        self._thought = thought
        self._history = ChatHistory(template, keep_reasoning=False)
        # As an agent sends them, and as the template gets them with no proxy between.
        self._sent: list[Message] = []
        self._own: list[Mapping[str, object]] = []
        self._is_exact = True

    def run(self) -> bool:
        """Returns whether every prompt was the template's own, to the letter."""
        template = self._template
        answer = template.lead + ANSWER + template.trail + template.trials.stop_after([ANSWERED, ASKED])
        for content in ("", ANSWER):
            self._add(ASKED, ASKED)
            if self._tools:
                self._call(content)
            self._own.append(self._reply(ANSWERED, answer, ANSWER, [])[1])
        self._add(ASKED, ASKED)
        self._prompt()
        return self._is_exact

    def _add(self, sent: Mapping[str, object], own: Mapping[str, object]) -> None:
        self._sent.append(Message.model_validate(sent))
        self._own.append(own)

    def _call(self, content: str) -> None:
        style = self._template.tool_style
        trials = self._template.trials
        call = ("find", _ARGUMENTS)
        assert style
        content *= style.text_frame is not None and self._template.think.close not in style.text_frame[1]
        text = trials.spell(style.writer, [call], content)
        own: Mapping[str, object] = style.writer.message(content, [(style.writer.trial_id("find"), *call)])
        reply, own = self._reply(own, text + trials.call_stop(style.writer), content, [call])
        written = reply.calls[0].id or reply.call_ids[0]
        result = {"role": "tool", "content": RESULT}
        self._own.append({**own, **style.writer.message(content, [(written, *call)])})
        self._add(result | {"tool_call_id": reply.call_ids[0]}, result | {"tool_call_id": written})

    def _reply(
        self, own: Mapping[str, object], text: str, content: str, calls: list[tuple[str, Any]]
    ) -> tuple[Reply, Mapping[str, object]]:
        """Has the model write `text` for the message `own`, which comes back with any reasoning."""
        template = self._template
        prompt, expected = self._prompt()
        thinking = own
        if self._thought:
            thinking = {**own, template.reasoning_field or "reasoning_content": self._thought}
        whole = self._render([*self._own, thinking], False)
        before, close, after = whole.removeprefix(expected).partition(template.think.close)
        if (
            template.reasons
            and whole.startswith(expected)
            and close
            and (_THOUGHT in before or not template.think.skip_opening(before))
        ):
            text = before + close + after[: len(after) - len(after.lstrip())] + text
        elif template.think.is_open(prompt.opening):
            text = template.think.close + text
        reply, _ = read_reply(template, template.encode(text), prompt.opening, (), Tools(self._tools, template))
        read = (reply.content.strip(), reply.reasoning or "", [call[:2] for call in reply.calls])
        if read != (content, _THOUGHT * (_THOUGHT in text), calls):
            raise TimError(f"a reply in its format cannot be parsed: {text[:200]!r}")
        self._history.echoes.name_calls(reply)
        self._history.echoes.add(EchoSource(reply, prompt.digest, prompt.echoes))
        self._sent.append(Message.model_validate(reply.message()))
        return reply, thinking if reply.reasoning else own

    def _render(self, messages: Sequence[Mapping[str, object]], asks: bool) -> str:
        messages = self._template.translate_roles(messages, bool(self._tools))
        return self._template.render(messages, self._tools, asks, strftime_now=self._history.started.strftime)

    def _prompt(self) -> tuple[Prompt, str]:
        """Returns our prompt and the template's own."""
        template = self._template
        expected = self._render(self._own, True)
        prompt = self._history.prompt(self._sent, self._tools, {}, _LETTERS)
        ours = "".join(map(template.decode, prompt.pieces))
        theirs = expected
        # Some templates number a conversation's calls, and the model here does not count.
        ours, theirs = (re.sub(r"\b\d\b", "0", text) for text in (ours, theirs))
        self._is_exact &= ours == theirs
        layout = rf"{re.escape(template.think.close)}|{re.escape(template.think.open)}|\s"
        ours, theirs = (re.sub(layout, "", text) for text in (ours, theirs))
        if ours != theirs:
            at = max(shared_items(ours, theirs) - 20, 0)
            raise TimError(f"it writes {theirs[at : at + 80]!r} where the model would have seen {ours[at : at + 80]!r}")
        return prompt, expected
