"""Finished turns as OpenAI's chat completion, whole or as server-sent events."""

import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from tim_plugin.proxy.reply import Reply
from tim_plugin.proxy.request import ChatRequest
from tim_plugin.proxy.template import Template
from tim_plugin.proxy.turns import Turn

# What OpenAI reports for a log-prob that it cannot.
_NO_LOG_PROB = -9999.0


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


def _deltas(choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    message, base = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
    yield base | {"delta": {"role": "assistant"}}
    for key in ("reasoning_content", "content"):
        if message.get(key) is not None:
            yield base | {"delta": {key: message[key]}}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield base | {"delta": {"tool_calls": [{"index": index, **call}]}}
    yield base | {"delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]}


def _message(reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            {"id": identity, "type": "function", "function": {"name": name, "arguments": to_json(arguments).decode()}}
            for identity, (name, arguments) in zip(reply.call_ids, reply.calls, strict=True)
        ]
    return message


def _log_probs(turn: Turn, template: Template) -> dict[str, Any]:
    entries = []
    for token, value in zip(turn.sample.ids, turn.sample.log_probs, strict=True):
        text = template.decode([token])
        raw = None if "\ufffd" in text else list(text.encode())
        log_prob = value if math.isfinite(value) else _NO_LOG_PROB
        entries.append({"token": text, "logprob": log_prob, "bytes": raw, "top_logprobs": []})
    return {"content": entries}
