"""The messages of a conversation."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, field_validator

from tim_plugin.proxy.errors import unsupported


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
    def _read_content(cls, content: object) -> object:
        if not isinstance(content, list):
            return "" if content is None else content
        return join_text(content, "messages")


def join_text(parts: Sequence[object], param: str) -> str:
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise unsupported(param, "Only text parts are served, not images, audio or files")
    return "\n".join(map(str, texts))
