"""The output items of OpenAI's Responses API, and the events that add up to each."""

from collections.abc import Iterator

from pydantic_core import to_json

from tim_plugin.proxy.api.openai_tools import client_arguments
from tim_plugin.proxy.api.request import Json
from tim_plugin.proxy.api.toolbox import ToolKey
from tim_plugin.proxy.chat.tool_format import Call

RESPONSE_PREFIX = "resp_"
# For each type of tool, the type of the item that calls it.
CALL_ITEMS = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "shell": "shell_call",
    "local_shell": "local_shell_call",
    "apply_patch": "apply_patch_call",
    "tool_search": "tool_search_call",
}
# For the calls that stream their text: its field, and the name of its events.
_STREAMED = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


def item_id(prefix: str, response_id: str, part: str) -> str:
    """It names the response and the part of it, so that a reference to the item needs no index."""
    return f"{prefix}_{response_id.removeprefix(RESPONSE_PREFIX)}_{part}"


def locate_item(identity: str) -> tuple[str, str]:
    """Returns the response's id and the part."""
    response, _, part = identity.partition("_")[2].partition("_")
    return RESPONSE_PREFIX + response, part


def call_item(key: ToolKey, call: Call, call_id: str, identity: str) -> Json:
    item: Json = {"type": CALL_ITEMS[key.kind], "id": identity, "call_id": call_id, "status": "completed"}
    arguments = client_arguments(key.kind, call.arguments)
    if key.namespace:
        item["namespace"] = key.namespace
    if key.kind == "function":
        return item | {"name": key.name, "arguments": to_json(arguments).decode()}
    if key.kind == "custom":
        return item | {"name": key.name, "input": arguments["input"]}
    if key.kind == "tool_search":
        return item | {"execution": "client", "arguments": arguments}
    return item | {"operation" if key.kind == "apply_patch" else "action": arguments}


def item_events(item: Json) -> Iterator[Json]:
    own = {"item_id": item["id"]}
    begun = item | {"status": "in_progress"}
    if item["type"] in _STREAMED:
        field, event = _STREAMED[item["type"]]
        yield {"type": "output_item.added", "item": begun | {field: ""}}
        yield own | {"type": f"{event}.delta", "delta": item[field]}
        yield own | {"type": f"{event}.done", "name": item["name"], field: item[field]}
    elif "content" in item:
        (part,) = item["content"]
        own |= {"content_index": 0}
        log_probs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        yield {"type": "output_item.added", "item": begun | {"content": []}}
        yield own | {"type": "content_part.added", "part": part | {"text": ""} | dict.fromkeys(log_probs, ())}
        yield own | log_probs | {"type": f"{part['type']}.delta", "delta": part["text"]}
        yield own | log_probs | {"type": f"{part['type']}.done", "text": part["text"]}
        yield own | {"type": "content_part.done", "part": part}
    else:
        yield {"type": "output_item.added", "item": begun}
    yield {"type": "output_item.done", "item": item}
