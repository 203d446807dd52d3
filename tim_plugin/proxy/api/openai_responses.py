"""OpenAI's Responses API."""

import time
from collections.abc import Iterator, Sequence

from pydantic import Field, PrivateAttr, field_validator

from tim_plugin.proxy.api.openai_chat import tool_choice
from tim_plugin.proxy.api.request import (
    ApiRequest,
    Count,
    Json,
    Stops,
    ToolList,
    Top,
    named_events,
    new_id,
    output_schema,
    token_log_probs,
)
from tim_plugin.proxy.api.responses_input import Item, Reasoning, ResponsesConversation, Text
from tim_plugin.proxy.api.responses_output import RESPONSE_PREFIX, call_item, item_events, item_id
from tim_plugin.proxy.api.toolbox import Toolbox
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.reply import whole_tokens
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat_request import ChatRequest, OutputConstraint, Stored
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.limits import MAX_MESSAGES
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.turns import Turn


class ResponsesRequest(ApiRequest):
    input: list[Item] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: ToolList = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Count | None = None
    stop: Stops = []
    top_logprobs: Top = 0
    include: list[str] = []
    store: bool = True
    metadata: Json = {}
    _id: str = PrivateAttr(default_factory=lambda: new_id(RESPONSE_PREFIX))
    _toolbox: Toolbox = PrivateAttr()

    @field_validator("input", mode="before")
    @classmethod
    def _read_input(cls, given: object) -> object:
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return given

    def to_chat_request(self, session: Session) -> ChatRequest:
        conversation = ResponsesConversation(session, self.tools)
        if self.previous_response_id is not None:
            conversation.resume(self.previous_response_id)
        for item in self.input:
            conversation.add(item)
        messages = list(conversation.messages)
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise ApiError(400, f"A conversation has 1 to {MAX_MESSAGES} messages.", param="input")
        if self.instructions:  # many templates take only one system message
            own = [messages.pop(0).content] if messages[0].role == "system" else []
            messages.insert(0, Message(role="system", content="\n\n".join([self.instructions, *own])))
        self._toolbox = conversation.toolbox
        mode, keys = tool_choice(self.tool_choice)
        chosen = self._toolbox.choose(mode, None if keys is None else self._toolbox.names_of(keys))
        schema = output_schema(conversation.format or self.text.format or {}, "text.format")
        return ChatRequest(
            messages,
            tools=chosen.tools,
            added_tools=chosen.added_tools,
            effort=conversation.effort or self.reasoning.effort,
            constraint=OutputConstraint(chosen.callable, not self.parallel_tool_calls, schema, "text.format"),
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            top=self.top_logprobs,
            stored=Stored(self._id, conversation.messages, conversation.changes) if self.store else None,
        )

    def answer(self, model: str, turns: Sequence[Turn], template: Template) -> Json:
        (turn,) = turns
        is_cut = turn.sample.finish == "length"
        thought = turn.reply.text[: turn.reply.answer_start]
        status = "incomplete" if is_cut else "completed"
        sampled = len(turn.reply.ids)
        reasoned = whole_tokens(template, turn.reply, 0, len(thought))[1] if thought else 0
        return {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(self._output(turn, template, status)),
            "usage": {
                "input_tokens": turn.start,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": sampled,
                "output_tokens_details": {"reasoning_tokens": reasoned or 0},
                "total_tokens": turn.start + sampled,
            },
            "temperature": turn.sampling.temperature,
            "top_p": turn.sampling.top_p,
            **{name: getattr(self, name) for name in _ECHOED},
        }

    def _output(self, turn: Turn, template: Template, status: str) -> Iterator[Json]:
        reply = turn.reply
        if reply.reasoning is not None:
            content: list[Json] = [{"type": "reasoning_text", "text": reply.reasoning}]
            # Some clients send back only this field, and read nothing into it.
            if "reasoning.encrypted_content" in self.include:
                sealed = reply.reasoning
            else:
                sealed = None
            yield {
                "type": "reasoning",
                "id": item_id("rs", self._id, "reasoning"),
                "summary": [],
                "content": content,
                "encrypted_content": sealed,
            }
        if reply.content or not reply.calls:
            wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
            if wanted:
                log_probs = token_log_probs(turn, template, self.top_logprobs, no_bytes=[])
            else:
                log_probs = []
            content = [{"type": "output_text", "text": reply.content, "annotations": [], "logprobs": log_probs}]
            identity = item_id("msg", self._id, "message")
            yield {"type": "message", "id": identity, "role": "assistant", "status": status, "content": content}
        for index, (call, call_id) in enumerate(zip(reply.calls, reply.call_ids, strict=True)):
            yield call_item(self._toolbox.key_of(call.name), call, call_id, item_id("fc", self._id, f"call{index}"))

    def events(self, whole: Json) -> bytes:
        begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[Json] = [{"type": kind, "response": begun} for kind in ("created", "in_progress")]
        for index, item in enumerate(whole["output"]):
            events += [event | {"output_index": index} for event in item_events(item)]
        events.append({"type": whole["status"], "response": whole})
        numbered = enumerate(events)
        return named_events(
            event | {"type": f"response.{event['type']}", "sequence_number": at} for at, event in numbered
        )


_ECHOED = (
    *("instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"),
    *("metadata", "store"),
)
