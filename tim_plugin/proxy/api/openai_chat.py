"""OpenAI's chat completions."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import Field, field_validator
from pydantic_core import to_json

from tim_plugin.proxy.api.openai_tools import client_arguments, custom_tool, model_arguments
from tim_plugin.proxy.api.request import (
    ApiRequest,
    Choices,
    Count,
    Effort,
    Json,
    Stops,
    ToolList,
    Top,
    choose_tools,
    new_id,
    output_schema,
    token_log_probs,
)
from tim_plugin.proxy.api.toolbox import ToolKey
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.reply import Reply
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat_request import ChatRequest, OutputConstraint
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.limits import MAX_MESSAGES
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.turns import Turn

# The types of tool that `tool_choice` names by their type alone.
_UNNAMED = ("shell", "local_shell", "apply_patch", "tool_search")


class ChatCompletionRequest(ApiRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: ToolList = []
    tool_choice: str | Json = "auto"
    functions: ToolList = []
    function_call: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json = {}
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    n: Choices = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stops = []
    logprobs: bool = False
    top_logprobs: Top = 0
    stream_options: Json = {}

    @field_validator("messages", mode="before")
    @classmethod
    def _read_messages(cls, messages: object) -> object:
        if isinstance(messages, list):
            return _with_function_calls(messages)
        return messages

    def to_chat_request(self, session: Session) -> ChatRequest:
        if self.functions and self.tools:
            raise ApiError(400, "A request has either tools or functions.", param="functions")
        given = self.tool_choice
        if self.function_call != "auto":
            given = self.function_call
        mode, keys = tool_choice(given)
        tools, demanded = choose_tools(self._as_functions(), mode, None if keys is None else [key.name for key in keys])
        self._restore_custom_calls(session)
        schema = output_schema(self.response_format, "response_format")
        is_single = bool(self.functions) or not self.parallel_tool_calls
        return ChatRequest(
            self.messages,
            tools=tools,
            effort=self.reasoning_effort,
            constraint=OutputConstraint(demanded, is_single, schema, budget=self.thinking_token_budget),
            n=self.n,
            max_tokens=min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
            stop=self.stop,
            top=self.top_logprobs,
        )

    def _as_functions(self) -> list[Json]:
        tools = [{"type": "function", "function": function} for function in self.functions]
        for index, given in enumerate(self.tools):
            if isinstance(given.get("custom"), dict):
                tool = custom_tool(given["custom"], "tools", f"tools[{index}]")
                given = tool.as_function(tool.key.name)
            tools.append(given)
        return tools

    def _custom_names(self) -> set[str]:
        return {tool["custom"]["name"] for tool in self.tools if isinstance(tool.get("custom"), dict)}

    def _restore_custom_calls(self, session: Session) -> None:
        if not (names := self._custom_names()):
            return
        for message in self.messages:
            for call in message.tool_calls or ():
                if call.function.name in names and isinstance(call.function.arguments, dict):
                    call.function.arguments = model_arguments(session, call.id, "custom", call.function.arguments)

    def _message(self, reply: Reply) -> Json:
        """Each call takes the form of the tool that it calls."""
        message = reply.message()
        if self.functions and reply.calls:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        names = self._custom_names()
        for index, call in enumerate(reply.calls):
            if call.name in names and isinstance(call.arguments.get("input"), str):
                custom = {"name": call.name, **client_arguments("custom", call.arguments)}
                message["tool_calls"][index] = {"id": reply.call_ids[index], "type": "custom", "custom": custom}
        return message

    def answer(self, model: str, turns: Sequence[Turn], template: Template) -> Json:
        choices = []
        for index, turn in enumerate(turns):
            finish = turn.sample.finish
            if turn.reply.calls and finish == "stop":
                finish = "function_call" if self.functions else "tool_calls"
            wanted = self.logprobs or self.top_logprobs
            if wanted:
                log_probs = {"content": token_log_probs(turn, template, self.top_logprobs)}
            else:
                log_probs = None
            choices.append(
                {"index": index, "message": self._message(turn.reply), "logprobs": log_probs, "finish_reason": finish}
            )
        return completion("chatcmpl-", "chat.completion", model, choices, turns)

    def events(self, whole: Json) -> bytes:
        deltas = [delta for choice in whole["choices"] for delta in _deltas(choice)]
        return chunks(whole | {"object": "chat.completion.chunk"}, deltas, self.stream_options)


def tool_choice(given: str | Json) -> tuple[object, list[ToolKey] | None]:
    """Returns the mode, and the tools that it allows. The Responses API has the same with less nesting."""
    if isinstance(given, str):
        return given, None
    kind = given.get("type", "function")
    if kind in ("function", "custom", *_UNNAMED):
        return "required", [_tool_key(given)]
    allowed = _inner(given, "allowed_tools")
    if kind != "allowed_tools" or not isinstance(allowed.get("tools"), list):
        return None, None
    return allowed.get("mode"), [_tool_key(tool) for tool in allowed["tools"]]


def _tool_key(given: Any) -> ToolKey:
    if isinstance(given, dict):
        kind = str(given.get("type", "function"))
    else:
        kind = "function"
    fields = _inner(given, kind)
    namespace = fields.get("namespace")
    return ToolKey(str(fields.get("name", kind)), kind, None if namespace is None else str(namespace))


def _inner(value: Any, key: str) -> Json:
    value = value.get(key, value) if isinstance(value, dict) else {}
    return value if isinstance(value, dict) else {}


def _with_function_calls(messages: list[Any]) -> list[Any]:
    """Rewrites calls of custom tools, and the older `function_call` and its role, as `tool_calls` of functions."""
    call_id = ""
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        if message.get("function_call") and not message.get("tool_calls"):
            call_id = f"call{index:05}"  # nine letters and digits, as some templates demand
            message["tool_calls"] = [{"id": call_id, "function": message["function_call"]}]
        elif message.get("role") == "function":
            message |= {"role": "tool", "tool_call_id": call_id}
        elif isinstance(message.get("tool_calls"), list):
            for call in message["tool_calls"]:
                if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):
                    function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
                    call |= {"type": "function", "function": function}
    return messages


def completion(prefix: str, kind: str, model: str, choices: list[Json], turns: Sequence[Turn]) -> Json:
    prompt = turns[0].start
    sampled = sum(len(turn.reply.ids) for turn in turns)
    usage = {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
    head = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}
    return head | {"choices": choices, "usage": usage}


def chunks(whole: Json, choices: Iterable[Json], options: Json) -> bytes:
    head = {key: whole[key] for key in ("id", "object", "created", "model")}
    listed = [head | {"choices": [choice]} for choice in choices]
    if options.get("include_usage"):
        listed.append(head | {"choices": [], "usage": whole["usage"]})
    return b"".join(b"data: %s\n\n" % data for data in [*map(to_json, listed), b"[DONE]"])


def error_body(error: ApiError) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _deltas(choice: Json) -> Iterator[Json]:
    written = choice["message"]
    base = {"index": choice["index"], "logprobs": None, "finish_reason": None}
    yield base | {"delta": {"role": "assistant"}}
    for key in ("reasoning_content", "content", "function_call"):
        if written.get(key) is not None:
            yield base | {"delta": {key: written[key]}}
    for index, call in enumerate(written.get("tool_calls", ())):
        yield base | {"delta": {"tool_calls": [{"index": index, **call}]}}
    yield base | {"delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]}
