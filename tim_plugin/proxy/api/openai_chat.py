"""OpenAI's chat completions."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from tim_plugin.proxy.api.request import (
    ApiRequest,
    Choices,
    Count,
    Json,
    Stops,
    ToolList,
    Top,
    choose_tools,
    new_id,
    output_schema,
    token_log_probs,
)
from tim_plugin.proxy.ask import Ask, Demand
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.limits import MAX_MESSAGES
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.turns import Turn


class ChatRequest(ApiRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: ToolList = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json = {}
    reasoning_effort: str | None = Field(None, pattern=r"^\w{1,32}$")
    thinking_token_budget: int | None = Field(None, ge=0)
    n: Choices = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stops = []
    logprobs: bool = False
    top_logprobs: Top = 0
    stream_options: Json = {}

    def ask(self, session: Session) -> Ask:
        tools, callable_ = choose_tools(self.tools, *tool_choice(self.tool_choice))
        schema = output_schema(self.response_format, "response_format")
        return Ask(
            self.messages,
            tools=tools,
            effort=self.reasoning_effort,
            demand=Demand(callable_, not self.parallel_tool_calls, schema, budget=self.thinking_token_budget),
            n=self.n,
            max_tokens=min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
            stop=self.stop,
            top=self.top_logprobs,
        )

    def answer(self, model: str, turns: Sequence[Turn], template: Template) -> Json:
        choices = []
        for index, turn in enumerate(turns):
            finish = "tool_calls" if turn.reply.calls and turn.sample.finish == "stop" else turn.sample.finish
            wanted = self.logprobs or self.top_logprobs
            log_probs = {"content": token_log_probs(turn, template, self.top_logprobs)} if wanted else None
            choices.append(
                {"index": index, "message": turn.reply.message(), "logprobs": log_probs, "finish_reason": finish}
            )
        return completion("chatcmpl-", "chat.completion", model, choices, turns)

    def events(self, whole: Json) -> bytes:
        deltas = [delta for choice in whole["choices"] for delta in _deltas(choice)]
        return chunks(whole | {"object": "chat.completion.chunk"}, deltas, self.stream_options)


def tool_choice(given: str | Json) -> tuple[object, list[object] | None]:
    """The mode, and the names that it allows. The Responses API has the same with less nesting."""

    def inner(value: Any, key: str) -> Json:
        value = value.get(key, value) if isinstance(value, dict) else {}
        return value if isinstance(value, dict) else {}

    if isinstance(given, str):
        return given, None
    if given.get("type") == "function":
        return "required", [inner(given, "function").get("name")]
    allowed = inner(given, "allowed_tools")
    if given.get("type") != "allowed_tools" or not isinstance(allowed.get("tools"), list):
        return None, None
    return allowed.get("mode"), [inner(tool, "function").get("name") for tool in allowed["tools"]]


def completion(prefix: str, kind: str, model: str, choices: list[Json], turns: Sequence[Turn]) -> Json:
    prompt, sampled = turns[0].start, sum(len(turn.reply.ids) for turn in turns)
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
    written, base = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
    yield base | {"delta": {"role": "assistant"}}
    for key in ("reasoning_content", "content"):
        if written.get(key) is not None:
            yield base | {"delta": {key: written[key]}}
    for index, call in enumerate(written.get("tool_calls", ())):
        yield base | {"delta": {"tool_calls": [{"index": index, **call}]}}
    yield base | {"delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]}
