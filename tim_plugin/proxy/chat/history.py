"""Turns a conversation into token ids, reusing every token that the engine sampled.

Each message that the model wrote is handed to the chat template with marks for its reasoning, its text and its calls'
arguments. The rendered text then falls into pieces: the marked turns, which become the sampled ids, and the text
between them, which is encoded once and remembered. So the template decides what the model sees, whatever the agent
has done to its history.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from tim_plugin.proxy.chat.echoes import Echo, Echoes, Ids, Said, parsed
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.prompt import Prompt
from tim_plugin.proxy.chat.reply import Reply, cut
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tool_style import ARGUMENTS, NAME, PLAIN
from tim_plugin.proxy.chat.vision import PromptImage
from tim_plugin.proxy.errors import ApiError, context_full

_MARK = f"@{secrets.token_hex(8)}"
# The reasoning, the answer or a call of the message with that index.
_MARKED = re.compile(rf"{_MARK}([rac])(\d+)@")
# No template writes more than this many characters between the start of a turn and its first argument.
_LEAD = 1024


class ChatHistory:
    """One session's replies. With `keep_reasoning` a reply stays whole, whatever the agent or the template drops."""

    def __init__(self, template: Template, keep_reasoning: bool) -> None:
        self._template = template
        self._keep_reasoning = keep_reasoning
        self.echoes = Echoes(template)
        self._encoded: dict[tuple[object, ...], Ids] = {}
        # Some templates write the date, which would change the prompt at midnight.
        self.started = datetime.now()

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, object]],
        options: Mapping[str, Any],
        limit: int,
        images: Mapping[str, PromptImage] | None = None,
    ) -> Prompt:
        """Changes nothing, so that a request which fails leaves no trace. Gives up early on one far over `limit`."""
        template = self._template
        said = list(map(self.echoes.read, messages))
        prompt = Prompt(*self.echoes.trace(said))
        call_ids = dict[str, str]()
        pairs = enumerate(zip(said, prompt.echoes, strict=True))
        written = [self._write(one, echo, index, call_ids) for index, (one, echo) in pairs]
        translated = template.translate_roles(written, bool(tools))
        if images and template.vision:
            translated, digests = template.vision.for_template(translated)
            prompt.images = tuple(images[digest] for digest in digests)
        text = template.render(translated, tools, strftime_now=self.started.strftime, **options)
        if images and template.vision:
            text = template.vision.expand(text, prompt.images)
        position = 0
        for index, group in groupby(_MARKED.finditer(text), lambda mark: int(mark[2])):
            marks = list(group)
            echo = prompt.echoes[index]
            assert echo
            before, ids = self._splice(text[position : marks[0].start()], marks[0][1], echo, prompt)
            self._append_text(before, prompt, limit)
            prompt.append(ids)
            position = self._end_of_turn(text, marks[-1], ids)
        self._append_text(text[position:], prompt, limit)
        prompt.opening = template.think.split_opening(text[position:])[1]
        return prompt

    def remember(self, prompt: Prompt) -> None:
        self._encoded |= prompt.encoded

    def _write(self, said: Said, echo: Echo | None, index: int, call_ids: dict[str, str]) -> dict[str, object]:
        """Returns the message as the template gets it.

        `call_ids` maps the client's ids to those that the model wrote.
        """
        template = self._template
        message = said.message
        style = self._template.tool_style
        reasoning = template.escape(said.reasoning) if said.reasoning else None
        calls: list[tuple[str, str, object]] = []
        if echo is None:
            if message.role == "system":
                content = said.content
            else:
                content = template.escape(said.content)
            calls = [
                (call.id, call.function.name, parsed(call.function.arguments)) for call in message.tool_calls or ()
            ]
            calls = template.escape(calls)
            for call in message.tool_calls or ():
                call_ids.pop(call.id, None)
        else:
            content = f"{_MARK}a{index}@"
            reply = echo.source.reply
            if message.tool_calls and style:
                content = ""
                calls = self._marked_calls(message, reply, index, call_ids)
            if echo.part is None and (reply.reasoning is None or self._keep_reasoning):
                reasoning = None
            elif echo.part is None and said.has_reasoning_of(reply):
                reasoning = f"{_MARK}r{index}@"
        if reasoning and template.reasons and not template.reasoning_field:
            content = f"{template.think.open}\n{reasoning}\n{template.think.close}\n\n{content}"
        written: dict[str, object] = {"role": message.role, "content": content}
        if calls and style:
            written = style.writer.message(content, calls)
        if reasoning and template.reasoning_field:
            written[template.reasoning_field] = reasoning
        labels = {"name": message.name, "tool_call_id": call_ids.get(message.tool_call_id or "", message.tool_call_id)}
        return written | {key: template.escape(label) for key, label in labels.items() if label}

    def _marked_calls(
        self, message: Message, reply: Reply, index: int, call_ids: dict[str, str]
    ) -> list[tuple[str, str, object]]:
        """Returns the calls with their own names and ids, by which templates label the results."""
        style = self._template.tool_style
        calls = list[tuple[str, str, object]]()
        assert style
        for sent, call, given in zip(message.tool_calls or (), reply.calls, reply.call_ids, strict=True):
            if PLAIN.fullmatch(call.name) and ":" not in call.name:
                name = call.name
            else:
                name = NAME
            identity = call.id if call.id and PLAIN.fullmatch(call.id) else given
            if not PLAIN.fullmatch(identity) or not (style.takes_any_id or re.fullmatch("[a-zA-Z0-9]{9}", identity)):
                identity = style.writer.trial_id(name, len(calls) % 10)
            call_ids[sent.id] = identity
            calls.append((identity, name, dict.fromkeys(ARGUMENTS, f"{_MARK}c{index}@")))
        return calls if style.is_parallel else calls[:1]

    def _splice(self, before: str, kind: str, echo: Echo, prompt: Prompt) -> tuple[str, Ids]:
        """Returns the text before a reply, less what the model wrote itself, and the reply's tokens."""
        template = self._template
        reply = echo.source.reply
        if kind == "c":
            lead = template.tool_style and template.tool_style.lead.search(before, max(len(before) - _LEAD, 0))
            if not lead:
                raise _unexpected(before[-200:])
            before = before[: lead.start()]
        if echo.part is not None:
            return before, echo.part
        if kind == "a":
            before = before.removesuffix(template.lead)
        if kind == "r" or reply.reasoning is None or self._keep_reasoning:
            # A template may open a past reply with other think tags than the one to be generated.
            prompt.replies.append(reply)
            return template.think.split_opening(before)[0] + reply.opening, reply.ids
        # A space belongs to the token after it.
        space = before.endswith(" ") and reply.text[: reply.answer_start].endswith(" ")
        key = (reply, space)
        if (ids := self._encoded.get(key)) is None:
            ids = prompt.encoded[key] = cut(template, reply, reply.answer_start - space, len(reply.text))
        return before[: len(before) - space], ids

    def _end_of_turn(self, text: str, mark: re.Match[str], ids: Ids) -> int:
        """Returns where the template's text goes on from these tokens."""
        template = self._template
        at = mark.end()
        if mark[1] == "c":
            if not (trail := template.tool_style and template.tool_style.trail.match(text, at)):
                raise _unexpected(text[at : at + 200])
            return trail.end()
        ended = ids and ids[-1] in template.stop_ids
        if ended and text.startswith(template.trail, at):
            return at + len(template.trail)
        return at

    def _append_text(self, text: str, prompt: Prompt, limit: int) -> None:
        template = self._template
        is_first = not prompt.pieces
        last = prompt.pieces[-1][-1] if prompt.pieces and prompt.pieces[-1] else None
        if last in template.stop_ids and (found := template.codec.marker.match(text)):
            own = template.codec.added[found[0]]
            is_role = own in template.role_ids
            is_past_end = own == template.past_end_id
            if own != last and (last in template.role_ids if is_role else is_past_end and not self._keep_reasoning):
                prompt.append(prompt.pop()[:-1])  # the template has another token in that place
            elif own == last or is_past_end or (own in template.stop_ids and not is_role):
                text = text[found.end() :]  # the model ended its turn itself
        key = (text, is_first)
        if (ids := self._encoded.get(key)) is None:
            if prompt.length > limit or template.codec.exceeds(text, limit - prompt.length):
                raise context_full(limit, "more")
            ids = prompt.encoded[key] = template.encode(text, starts_prompt=is_first)
        prompt.append(ids)


def _unexpected(text: str) -> ApiError:
    message = f"The chat template renders a tool call differently than it did at start-up: {text!r}."
    return ApiError(400, message, param="messages")
