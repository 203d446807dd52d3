"""The messages of Anthropic's API, as a template's messages and tools."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from tim_plugin.proxy.api.anthropic_tools import change_tools, read_toolbox
from tim_plugin.proxy.api.request import Effort, Json, parse
from tim_plugin.proxy.chat.marks import join_lines, mark_of_source
from tim_plugin.proxy.chat.messages import Function, Message, ToolCall
from tim_plugin.proxy.errors import unsupported

_TEXTS = ("text", "document", "search_result")
_CHANGES = ("tool_addition", "tool_removal")
_BLOCKS = {
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "user": (*_TEXTS, *_CHANGES, "image", "tool_result"),
    "system": (*_TEXTS, *_CHANGES, "tool_result"),
}


class Output(BaseModel):
    effort: Effort | None = None
    format: Json | None = None


class _Block(BaseModel):
    """The fields of all types of block."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | list[Any] | Json | None = None
    status: str | None = None
    tool: Json = {}
    tool_name: str = ""
    source: str | Json = ""
    title: str | None = None
    context: str | None = None


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: list[_Block] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Output | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _read_content(cls, content: object) -> object:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        return content


class AnthropicConversation:
    """`tools` are the request's definitions and then the blocks that changed them, as a thread stores them."""

    def __init__(self, messages: list[Message], tools: Sequence[Json]) -> None:
        self.messages = messages
        self.tools = list(tools)
        self.effort: str | None = None  # that a system message has set
        self.toolbox = read_toolbox([tool for tool in tools if tool.get("type") not in _CHANGES])
        for block in tools:
            if block.get("type") in _CHANGES:
                change_tools(self.toolbox, block, bool(block.get("is_late")))
        self._earlier = len(messages)

    def extend(self, messages: Sequence[InputMessage]) -> None:
        last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        for index, message in enumerate(messages):
            for block in message.content:
                if block.type not in _BLOCKS[message.role]:
                    raise _not_served(message.role, block)
            if message.output_config and message.output_config.effort:
                self.effort = message.output_config.effort
            if message.role == "assistant":
                self._add_reply(message.content)
            else:
                self._add_other(message, is_cleared=message.clear_at == "next_user_message" and index < last_user)

    def _add_reply(self, blocks: Sequence[_Block]) -> None:
        # Two in a row are one turn, as when a prefill and the rest of its reply are sent back.
        if len(self.messages) == self._earlier or self.messages[-1].role != "assistant":
            self.messages.append(Message(role="assistant", tool_calls=[]))
        reply = self.messages[-1]
        reply.content += "\n".join(block.text for block in blocks if block.type == "text")
        thinking = "\n".join(block.thinking for block in blocks if block.type == "thinking")
        reply.reasoning_content = thinking or reply.reasoning_content
        uses = [block for block in blocks if block.type == "tool_use"]
        calls = [ToolCall(id=use.id, function=Function(name=use.name, arguments=use.input)) for use in uses]
        reply.tool_calls = [*(reply.tool_calls or ()), *calls]

    def _add_other(self, message: InputMessage, is_cleared: bool) -> None:
        texts: list[str] = []
        for block in message.content:
            if block.type == "tool_result":
                self.messages.append(Message(role="tool", content=self._result(block), tool_call_id=block.tool_use_id))
            elif block.type in _CHANGES:
                texts += filter(None, [self._change(block.type, block.tool)])
            elif not is_cleared:
                texts.append(self._text(block))
        if texts or (message.role == "user" and not message.content):
            self.messages.append(Message(role=message.role, content=join_lines(texts)))

    def _result(self, block: _Block) -> str:
        text = self._content(block.content)
        if block.status == "running":
            return f"The call is still running.\n{text}".rstrip()
        return text

    def _content(self, content: object) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        parts = content if isinstance(content, list) else [content]
        return join_lines([self._text(parse(_Block, part, "messages", "A block of content")) for part in parts])

    def _text(self, block: _Block) -> str:
        if block.type == "text":
            return block.text
        if block.type == "tool_reference":  # the result of the client's own search for tools
            return self._change("tool_addition", {"type": "tool_reference", "name": block.tool_name})
        source = block.source
        if block.type == "image":
            return mark_of_source(source, "messages")
        if block.type == "search_result" and isinstance(source, str):
            return "\n".join(filter(None, (block.title, source, self._content(block.content))))
        if block.type == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
            body = self._content(source.get("data") or source.get("content"))
            return "\n".join(filter(None, (block.title, block.context, body)))
        raise _not_served("user", block)

    def _change(self, kind: str, tool: Json) -> str:
        is_late = any(message.role == "assistant" for message in self.messages)
        self.tools.append({"type": kind, "tool": tool, "is_late": is_late})
        return change_tools(self.toolbox, self.tools[-1], is_late)


def _not_served(role: str, block: _Block) -> Exception:
    unless = ", unless it is plain text" if block.type == "document" else ""
    return unsupported("messages", f"A {role} block of the type {block.type[:100]!r} is not served{unless}")
