"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, PrivateAttr
from pydantic_core import to_json

from tim_plugin.proxy.api.anthropic_input import AnthropicConversation, InputMessage, Output
from tim_plugin.proxy.api.request import (
    ApiRequest,
    Count,
    Json,
    Stops,
    ToolList,
    named_events,
    new_id,
    output_schema,
)
from tim_plugin.proxy.chat.messages import Message, join_text
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat_request import ChatRequest, OutputConstraint, Stored
from tim_plugin.proxy.errors import ApiError, unsupported
from tim_plugin.proxy.limits import MAX_MESSAGES
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.turns import Turn

_MODES = {"any": "required", "tool": "required"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
# The client then sends its whole conversation again.
_NO_THREAD = "thread_not_found"
# Clients keep a thinking block only if it has a signature. Nothing checks it.
_SIGNATURE = "unsigned"


class _ToolChoice(BaseModel):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(BaseModel):
    type: str
    budget_tokens: Count | None = None


class _Thread(BaseModel):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class MessagesRequest(ApiRequest):
    messages: list[InputMessage] = Field(max_length=MAX_MESSAGES)
    system: str | list[Any] = ""
    tools: ToolList = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: Output = Output()
    output_format: Json = {}
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    thread: _Thread | None = None
    _id: str = PrivateAttr(default_factory=lambda: new_id("msg_"))
    _prefill: str = PrivateAttr("")

    def to_chat_request(self, session: Session) -> ChatRequest:
        conversation = self._start(session)
        conversation.extend(self.messages)
        messages = conversation.messages
        choice = self.tool_choice
        if self.messages and self.messages[-1].role == "assistant":  # which is the start of the reply
            if (begun := messages.pop()).tool_calls:
                raise ApiError(400, "The last message has a tool_use with no tool_result after it.", param="messages")
            self._prefill = begun.content
        if not self.messages or not 0 < len(messages) <= MAX_MESSAGES:
            raise ApiError(400, f"A conversation has 1 to {MAX_MESSAGES} messages to answer.", param="messages")
        names = [choice.name] if choice.type == "tool" else None
        chosen = conversation.toolbox.choose(_MODES.get(choice.type, choice.type), names)
        schema = output_schema(self.output_config.format or self.output_format, "output_config.format")
        if self._prefill and (chosen.callable or schema):
            raise unsupported(
                "messages", "A prefilled reply cannot be combined with a forced tool call or output format"
            )
        thinking = self.thinking.type != "disabled" if self.thinking else None
        single = bool(choice.disable_parallel_tool_use)
        budget = self.thinking.budget_tokens if self.thinking else None
        return ChatRequest(
            messages,
            tools=chosen.tools,
            added_tools=chosen.added_tools,
            thinking=thinking,
            effort=None if thinking is False else conversation.effort or self.output_config.effort,
            constraint=OutputConstraint(chosen.callable, single, schema, "output_config.format", self._prefill, budget),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            stored=Stored(self._id, messages, conversation.tools) if self.thread else None,
        )

    def _start(self, session: Session) -> AnthropicConversation:
        """Returns the messages before the request's own, and the tools. A thread that goes on sends neither again."""
        if self.thread and self.thread.type == "continue":
            if not (stored := session.stored(self.thread.previous_message_id)):
                raise ApiError(404, "This session has no thread with that previous_message_id.", _NO_THREAD)
            return AnthropicConversation(stored.messages, stored.tools)
        if isinstance(self.system, str):
            system = self.system
        else:
            system = join_text(self.system, "system")
        return AnthropicConversation([Message(role="system", content=system)] if system else [], self.tools)

    def answer(self, model: str, turns: Sequence[Turn], template: Template) -> Json:
        (turn,) = turns
        reply = turn.reply
        blocks = list[Json]()
        prefill = self._prefill
        if reply.reasoning:
            blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
        if prefill:
            text = reply.content.lstrip().removeprefix(prefill.lstrip())
        else:
            text = reply.content
        if text or not reply.calls:
            blocks.append({"type": "text", "text": text})
        for identity, call in zip(reply.call_ids, reply.calls, strict=True):
            blocks.append({"type": "tool_use", "id": identity, "name": call.name, "input": call.arguments})
        if reply.calls:
            reason = "tool_use"
        elif reply.stop is None:
            reason = "end_turn"
        else:
            reason = "stop_sequence"
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": blocks,
            "stop_reason": "max_tokens" if turn.sample.finish == "length" else reason,
            "stop_sequence": reply.stop if reason == "stop_sequence" else None,
            "usage": {"input_tokens": turn.start, "output_tokens": len(reply.ids)},
        }

    def events(self, whole: Json) -> bytes:
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        begun: Json = whole | dict.fromkeys(ending) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
        events: list[Json] = [{"type": "message_start", "message": begun}]
        for index, block in enumerate(whole["content"]):
            events += [event | {"index": index} for event in _block_events(block)]
        events += [{"type": "message_delta", "delta": ending, "usage": whole["usage"]}, {"type": "message_stop"}]
        return named_events(events)


def error_body(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    if error.code == _NO_THREAD:
        details = {"details": {"error_code": error.code}}
    else:
        details = {}
    return {"type": "error", "error": {"type": kind, "message": str(error), **details}}


def _block_events(block: Json) -> Iterator[Json]:
    empty: Json
    if block["type"] == "tool_use":
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": to_json(block["input"]).decode()}]
    else:
        keys = [key for key in block if key != "type"]
        empty = dict.fromkeys(keys, "")
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in keys]
    yield {"type": "content_block_start", "content_block": block | empty}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}
