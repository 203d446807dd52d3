"""The messages of a conversation."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ValidationInfo, field_validator

from tim_plugin.proxy.chat.marks import join_lines, mark_of_url
from tim_plugin.proxy.errors import unsupported

# Of the messages that may hold images. A template has no place for one in any other.
IMAGE_ROLES = ("user", "tool")


class Function(BaseModel):
    name: str
    arguments: str | dict[str, object] = "{}"


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    """Clients send replies back with every field that they parsed, so unknown fields pass."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _read_role(cls, role: object) -> object:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _read_content(cls, content: object, info: ValidationInfo) -> object:
        if not isinstance(content, list):
            return "" if content is None else content
        return join_text(content, "messages", info.data.get("role") in IMAGE_ROLES)


def join_text(parts: Sequence[object], param: str, takes_images: bool = False) -> str:
    texts = []
    for part in parts:
        fields = part if isinstance(part, dict) else {}
        if takes_images and fields.get("type") in ("image_url", "input_image"):
            texts.append(mark_of_url(fields.get("image_url"), param))
        elif isinstance(text := fields.get("text", fields.get("refusal")), str):
            texts.append(text)
        else:
            raise unsupported(param, "Only text parts are served, and images from the user or a tool")
    return join_lines(texts)
