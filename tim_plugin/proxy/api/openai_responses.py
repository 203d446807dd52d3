"""OpenAI's Responses API."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, Field, PrivateAttr, field_validator

from tim_plugin.proxy.api.openai_chat import tool_choice
from tim_plugin.proxy.api.request import (
    ApiRequest,
    Count,
    Json,
    Stops,
    ToolList,
    Top,
    choose_tools,
    function_tool,
    named_events,
    new_id,
    output_schema,
    token_log_probs,
)
from tim_plugin.proxy.ask import Ask, Demand, Stored
from tim_plugin.proxy.chat.messages import Function, Message, ToolCall, join_text
from tim_plugin.proxy.chat.reply import whole_tokens
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import ApiError, unsupported
from tim_plugin.proxy.limits import MAX_MESSAGES
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.turns import Turn


class _Item(BaseModel):
    type: str = "message"
    role: str = ""
    content: str | list[Any] | None = None
    summary: list[Any] | None = None
    encrypted_content: str | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = "{}"
    output: str | list[Any] | None = None


class _Reasoning(BaseModel):
    effort: str | None = Field(default=None, pattern=r"^\w{1,32}$")


class _Text(BaseModel):
    format: Json | None = None


class ResponsesRequest(ApiRequest):
    input: list[_Item] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: ToolList = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: Count | None = None
    stop: Stops = []
    top_logprobs: Top = 0
    include: list[str] = []
    store: bool = True
    metadata: Json = {}
    _id: str = PrivateAttr(default_factory=lambda: new_id("resp_"))

    @field_validator("input", mode="before")
    @classmethod
    def _read_input(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def ask(self, session: Session) -> Ask:
        conversation = self._earlier(session) + _messages(self.input)
        if not 0 < len(conversation) <= MAX_MESSAGES:
            raise ApiError(400, f"A conversation has 1 to {MAX_MESSAGES} messages.", param="input")
        messages = list(conversation)
        if self.instructions:  # many templates take only one system message
            own = [messages.pop(0).content] if messages[0].role == "system" else []
            messages.insert(0, Message(role="system", content="\n\n".join([self.instructions, *own])))
        listed = [function_tool(index, tool) for index, tool in enumerate(self.tools)]
        tools, callable_ = choose_tools(listed, *tool_choice(self.tool_choice))
        schema = output_schema(self.text.format or {}, "text.format")
        return Ask(
            messages,
            tools=tools,
            effort=self.reasoning.effort,
            demand=Demand(callable_, not self.parallel_tool_calls, schema, "text.format"),
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            top=self.top_logprobs,
            stored=Stored(self._id, conversation, []) if self.store else None,
        )

    def _earlier(self, session: Session) -> list[Message]:
        if self.previous_response_id is None:
            return []
        if not (stored := session.stored(self.previous_response_id)):
            problem = "This session has stored no response with that id."
            raise ApiError(400, problem, "previous_response_not_found", "previous_response_id")
        return stored.messages

    def answer(self, model: str, turns: Sequence[Turn], template: Template) -> Json:
        (turn,) = turns
        is_cut, thought = turn.sample.finish == "length", turn.reply.text[: turn.reply.answer_start]
        status, sampled = "incomplete" if is_cut else "completed", len(turn.reply.ids)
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
            sealed = reply.reasoning if "reasoning.encrypted_content" in self.include else None
            yield {
                "type": "reasoning",
                "id": new_id("rs_"),
                "summary": [],
                "content": content,
                "encrypted_content": sealed,
            }
        if reply.content or not reply.calls:
            wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
            log_probs = token_log_probs(turn, template, self.top_logprobs, no_bytes=[]) if wanted else []
            content = [{"type": "output_text", "text": reply.content, "annotations": [], "logprobs": log_probs}]
            yield {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": status, "content": content}
        for call in reply.message().get("tool_calls", ()):
            head = {"type": "function_call", "id": new_id("fc_"), "call_id": call["id"], "status": "completed"}
            yield head | call["function"]

    def events(self, whole: Json) -> bytes:
        begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[Json] = [{"type": kind, "response": begun} for kind in ("created", "in_progress")]
        for index, item in enumerate(whole["output"]):
            events += [event | {"output_index": index} for event in _item_events(item)]
        events.append({"type": whole["status"], "response": whole})
        numbered = enumerate(events)
        return named_events(
            event | {"type": f"response.{event['type']}", "sequence_number": at} for at, event in numbered
        )


_ECHOED = (
    *("instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"),
    *("metadata", "store"),
)


def _messages(items: Sequence[_Item]) -> list[Message]:
    """The items of one reply become one message."""
    messages: list[Message] = []

    def assistant(is_new: bool = False) -> Message:
        if is_new or not messages or messages[-1].role != "assistant":
            messages.append(Message(role="assistant"))
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            text = _text(item.content) or item.encrypted_content or _text(item.summary)
            assistant(is_new=True).reasoning_content = text
        elif item.type == "function_call":
            call = ToolCall(id=item.call_id, function=Function(name=item.name or "", arguments=item.arguments))
            last = assistant()
            last.tool_calls = [*(last.tool_calls or ()), call]
        elif item.type == "function_call_output":
            messages.append(Message(role="tool", content=_text(item.output), tool_call_id=item.call_id))
        elif item.type != "message":
            raise unsupported("input", f"An item of the type {item.type[:100]!r} is not served")
        elif item.role == "assistant":
            assistant(is_new=bool(messages and messages[-1].content)).content = _text(item.content)
        else:
            messages.append(Message.model_validate({"role": item.role, "content": _text(item.content)}))
    return messages


def _text(content: str | list[Any] | None) -> str:
    return join_text(content, "input") if isinstance(content, list) else content or ""


def _item_events(item: Json) -> Iterator[Json]:
    own = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield {"type": "output_item.added", "item": item | {"arguments": "", "status": "in_progress"}}
        yield own | {"type": "function_call_arguments.delta", "delta": item["arguments"]}
        yield own | {"type": "function_call_arguments.done", "name": item["name"], "arguments": item["arguments"]}
    else:
        (part,), own = item["content"], own | {"content_index": 0}
        log_probs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        yield {"type": "output_item.added", "item": item | {"content": [], "status": "in_progress"}}
        yield own | {"type": "content_part.added", "part": part | {"text": ""} | dict.fromkeys(log_probs, ())}
        yield own | log_probs | {"type": f"{part['type']}.delta", "delta": part["text"]}
        yield own | log_probs | {"type": f"{part['type']}.done", "text": part["text"]}
        yield own | {"type": "content_part.done", "part": part}
    yield {"type": "output_item.done", "item": item}
