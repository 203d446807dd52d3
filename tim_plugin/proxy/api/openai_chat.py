"""OpenAI's chat completions: the request, and the reply, whole or streamed. What cannot be honoured is refused."""

import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import to_json

from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.reply import Reply
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import ApiError, unsupported
from tim_plugin.proxy.limits import MAX_CHOICES, MAX_STOPS
from tim_plugin.proxy.turns import Turn

_BIASED = "It would make the engine sample from another distribution than the trainer scores"
_CONSTRAINED = f"It needs constrained decoding. {_BIASED}"
# A parameter, the values at which it does nothing, and why no other is possible.
_NEUTRAL: dict[str, tuple[tuple[object, ...], str]] = {
    "frequency_penalty": ((0,), _BIASED),
    "presence_penalty": ((0,), _BIASED),
    "repetition_penalty": ((1,), _BIASED),
    "min_p": ((0,), _BIASED),
    "logit_bias": (({},), _BIASED),
    "response_format": (({"type": "text"},), _CONSTRAINED),
    "parallel_tool_calls": ((True,), _CONSTRAINED),
    "top_logprobs": ((0,), "Only the sampled token's log-prob is recorded"),
    "modalities": ((["text"],), "Only text is served"),
    "store": ((False,), "A session's trajectories are all that is stored"),
    "service_tier": (("auto", "default"), "There is one tier"),
}
# Labels for OpenAI's own books, with no bearing on a reply.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
# What OpenAI reports for a log-prob that it cannot.
_NO_LOG_PROB = -9999.0


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(_Strict):
    messages: list[Message] = Field(min_length=1)
    model: str = ""
    tools: list[dict[str, Any]] = []
    tool_choice: object = "auto"
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**62), lt=2**62)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=MAX_STOPS)
    logprobs: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_rest(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept = {}
        for key, value in given.items():
            if value is None or key in _LABELS:
                continue
            if key in cls.model_fields:
                kept[key] = [value] if key == "stop" and isinstance(value, str) else value
            elif key not in _NEUTRAL:
                raise unsupported(key[:100], "The proxy has no such parameter")
            elif value not in _NEUTRAL[key][0]:
                raise unsupported(key, _NEUTRAL[key][1])
        return kept

    @model_validator(mode="after")
    def _check_tools(self) -> "ChatRequest":
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", f"Only 'auto' and 'none' are served. {_CONSTRAINED}")
        for index, tool in enumerate(self.tools):
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ApiError(400, f"tools[{index}] needs a function with a name.", param="tools")
            if not isinstance(function.get("parameters") or {}, dict):
                raise ApiError(400, f"The parameters of tools[{index}] are not a JSON schema.", param="tools")
        if self.tool_choice == "none":
            self.tools = []
        return self


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:200] or None
        raise ApiError(400, f"{param or 'The body'}: {problem['msg']}.", param=param) from None


def completion(
    request: ChatRequest, model: str, choices: Sequence[tuple[Reply, Turn]], template: Template
) -> dict[str, Any]:
    prompt, sampled = choices[0][1].start, sum(len(reply.ids) for reply, _ in choices)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {
                "index": index,
                "message": _message(reply),
                "logprobs": _log_probs(turn, template) if request.logprobs else None,
                "finish_reason": "tool_calls" if reply.calls and turn.sample.finish == "stop" else turn.sample.finish,
            }
            for index, (reply, turn) in enumerate(choices)
        ],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def events(whole: dict[str, Any], include_usage: bool) -> bytes:
    """The stream that adds up to a completion."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = [head | {"choices": [delta]} for choice in whole["choices"] for delta in _deltas(choice)]
    if include_usage:
        chunks.append(head | {"choices": [], "usage": whole["usage"]})
    return b"".join(b"data: %s\n\n" % data for data in [*map(to_json, chunks), b"[DONE]"])


def _deltas(choice: dict[str, Any]) -> Iterator[dict[str, object]]:
    message, base = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
    yield base | {"delta": {"role": "assistant"}}
    for key in ("reasoning_content", "content"):
        if message.get(key) is not None:
            yield base | {"delta": {key: message[key]}}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield base | {"delta": {"tool_calls": [{"index": index, **call}]}}
    yield base | {"delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]}


def _message(reply: Reply) -> dict[str, object]:
    message: dict[str, object] = {"role": "assistant", "content": reply.content}
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            {"id": identity, "type": "function", "function": {"name": name, "arguments": to_json(arguments).decode()}}
            for identity, (name, arguments) in zip(reply.call_ids, reply.calls, strict=True)
        ]
    return message


def _log_probs(turn: Turn, template: Template) -> dict[str, object]:
    entries = []
    for token, value in zip(turn.sample.ids, turn.sample.log_probs, strict=True):
        text = template.decode([token])
        raw = None if "\ufffd" in text else list(text.encode())
        log_prob = value if math.isfinite(value) else _NO_LOG_PROB
        entries.append({"token": text, "logprob": log_prob, "bytes": raw, "top_logprobs": []})
    return {"content": entries}
