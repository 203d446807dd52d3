"""The input items of OpenAI's Responses API, as messages and tools."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from tim_plugin.proxy.api.openai_tools import is_hosted_search, model_arguments, read_tools
from tim_plugin.proxy.api.request import Effort, Json, parse
from tim_plugin.proxy.api.responses_output import CALL_ITEMS, locate_item
from tim_plugin.proxy.api.toolbox import Tool, Toolbox, ToolKey
from tim_plugin.proxy.chat.messages import IMAGE_ROLES, Function, Message, ToolCall, join_text
from tim_plugin.proxy.errors import ApiError, unsupported
from tim_plugin.proxy.session import Session

_CALL_KINDS = {item: kind for kind, item in CALL_ITEMS.items()}
_RESULTS = ("function_call_output", "custom_tool_call_output", "local_shell_call_output", "apply_patch_call_output")


class Reasoning(BaseModel):
    effort: Effort | None = None


class Text(BaseModel):
    format: Json | None = None


class Item(BaseModel):
    """The fields of all types of item."""

    type: str | None = None
    id: str | None = None
    role: str = ""
    content: str | list[Any] | None = None
    summary: list[Any] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""
    action: Json | None = None
    operation: Json | None = None
    output: str | list[Any] | Json | None = None
    status: str | None = None
    tools: list[Json] | Json | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    current_time: str = ""


class _Outcome(BaseModel):
    type: str
    exit_code: int | None = None


class _ShellOutput(BaseModel):
    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome


class _Reference(BaseModel):
    type: str
    name: str | None = None
    namespace: str | None = None


class _Entry(BaseModel):
    definition: Json | None = None
    reference: Json = {}


class _ToolUpdate(BaseModel):
    add: list[_Entry] = []
    remove: list[Json] = []
    replace: list[_Entry] | None = None


class ResponsesConversation:
    """Attributes:
    changes: the items that changed the tools or the settings, for a later request to apply again.
    effort, format: those that an item has set.
    """

    def __init__(self, session: Session, definitions: Sequence[Json]) -> None:
        self._session = session
        self.toolbox = Toolbox(read_tools(definitions, "tools"), defers=not any(map(is_hosted_search, definitions)))
        self.messages: list[Message] = []
        self.changes: list[Json] = []
        self.effort: str | None = None
        self.format: Json | None = None
        self._earlier = 0  # how many of the messages are a stored response's

    def resume(self, response_id: str) -> None:
        if not (stored := self._session.stored(response_id)):
            problem = "This session has stored no response with that id."
            raise ApiError(400, problem, "previous_response_not_found", "previous_response_id")
        self.messages = stored.messages
        self.changes = list(stored.tools)
        self._earlier = len(self.messages)
        for change in self.changes:
            self._apply(Item.model_validate(change["item"]), change["is_late"])

    def add(self, item: Item) -> None:
        """The items of one reply become one message."""
        kind = item.type or ("item_reference" if item.id and not item.role else "message")
        if kind == "message" and item.role == "assistant":
            self._add_answer(_text(item.content))
        elif kind == "message":
            content = _text(item.content, item.role in IMAGE_ROLES)
            self.messages.append(Message.model_validate({"role": item.role, "content": content}))
        elif kind == "reasoning":
            self._add_reasoning(_text(item.content) or item.encrypted_content or _text(item.summary))
        elif kind in _CALL_KINDS:
            self._add_call(self._call(item, _CALL_KINDS[kind]))
        elif kind in _RESULTS:
            self._add_result(item, _result_text(item))
        elif kind == "shell_call_output":
            self._add_result(item, _shell_text(item.output))
        elif kind == "tool_search_output":
            self._add_result(item, self._change(item) or "No tool was found.")
        elif kind in ("additional_tools", "configuration_update"):
            if told := self._change(item):
                self.messages.append(Message(role="system", content=told))
        elif kind == "current_time_reminder":
            self.messages.append(Message(role="system", content=f"The time is {item.current_time}."))
        elif kind == "agent_message":  # from one of Codex's agents to another
            self.messages.append(Message(role="user", content=_agent_text(item.content)))
        elif kind == "item_reference":
            self._add_stored(item.id or "")
        else:
            raise unsupported("input", f"An item of the type {kind[:100]!r} is not served")

    def _reply(self, is_new: bool = False) -> Message:
        if is_new or len(self.messages) == self._earlier or self.messages[-1].role != "assistant":
            self.messages.append(Message(role="assistant"))
        return self.messages[-1]

    def _add_reasoning(self, text: str) -> None:
        self._reply(is_new=True).reasoning_content = text

    def _add_answer(self, text: str) -> None:
        self._reply(is_new=bool(self.messages and self.messages[-1].content)).content = text

    def _add_call(self, call: ToolCall) -> None:
        reply = self._reply()
        reply.tool_calls = [*(reply.tool_calls or ()), call]

    def _add_result(self, item: Item, text: str) -> None:
        # The result of a local shell has its call's id under `id`.
        self.messages.append(Message(role="tool", content=text, tool_call_id=item.call_id or item.id or ""))

    def _add_stored(self, item_id: str) -> None:
        response_id, part = locate_item(item_id)
        stored = self._session.stored(response_id)
        reply = stored.messages[-1] if stored else None
        if reply:
            calls = {f"call{index}": call for index, call in enumerate(reply.tool_calls or ())}
        else:
            calls = {}
        if reply and part == "reasoning":
            self._add_reasoning(reply.reasoning_content or "")
        elif reply and part == "message":
            self._add_answer(reply.content)
        elif part in calls:
            self._add_call(calls[part])
        else:
            raise ApiError(400, f"This session has stored no item with the id {item_id[:100]!r}.", param="input")

    def _call(self, item: Item, kind: str) -> ToolCall:
        call_id = item.call_id or ""
        name = (item.name or "") if kind in ("function", "custom") else kind
        arguments = item.arguments
        if kind not in ("function", "tool_search"):
            sent = item.action or item.operation or {"input": item.input}
            arguments = model_arguments(self._session, call_id, kind, sent)
        name = self.toolbox.name_of(ToolKey(name, kind, item.namespace))
        return ToolCall(id=call_id, function=Function(name=name, arguments=arguments))

    def _change(self, item: Item) -> str:
        """Returns what to tell the model."""
        is_late = any(message.role == "assistant" for message in self.messages)
        self.changes.append({"item": item.model_dump(exclude_defaults=True), "is_late": is_late})
        return self._apply(item, is_late)

    def _apply(self, item: Item, is_late: bool) -> str:
        if item.reasoning and item.reasoning.effort:
            self.effort = item.reasoning.effort
        if item.text and item.text.format:
            self.format = item.text.format
        if not isinstance(item.tools, dict):
            return self.toolbox.add(read_tools(item.tools or (), "input"), is_late)
        update = parse(_ToolUpdate, item.tools, "input", "The tools of a configuration_update")
        added = [tool for entry in (*update.add, *(update.replace or ())) for tool in self._entry_tools(entry)]
        removed = [tool for reference in update.remove for tool in self._referred(reference)]
        if update.replace is not None:
            kept = {tool.key for tool in added}
            removed = [tool for tool in self.toolbox.known if tool.key not in kept]
        told = (self.toolbox.remove(removed, is_late), self.toolbox.add(added, is_late))
        return "\n\n".join(filter(None, told))

    def _entry_tools(self, entry: _Entry) -> list[Tool]:
        if entry.definition:
            return read_tools([entry.definition], "input")
        return self._referred(entry.reference)

    def _referred(self, given: Json) -> list[Tool]:
        reference = parse(_Reference, given, "input", "A reference to a tool")
        if reference.type == "namespace":
            tools = [tool for tool in self.toolbox.known if reference.name and tool.key.namespace == reference.name]
        else:
            key = ToolKey(reference.name or reference.type, reference.type, reference.namespace)
            tools = [tool for tool in self.toolbox.known if tool.key == key]
        if not tools and not reference.type.startswith("web_search"):
            problem = f"An item refers to the tool {(reference.name or reference.type)[:100]!r}, which is not defined."
            raise ApiError(400, problem, param="input")
        return tools


def _text(content: str | list[Any] | Json | None, takes_images: bool = False) -> str:
    if isinstance(content, dict):
        content = [content]
    if isinstance(content, list):
        return join_text(content, "input", takes_images)
    return content or ""


def _result_text(item: Item) -> str:
    text = _text(item.output, takes_images=True)
    if item.type != "apply_patch_call_output":
        return text
    if item.status == "failed":
        outcome = "The patch failed."
    else:
        outcome = "The patch was applied."
    return f"{outcome}\n{text}".rstrip()


def _shell_text(output: str | list[Any] | Json | None) -> str:
    if not isinstance(output, list):
        return _text(output)
    lines: list[str] = []
    for given in output:
        result = parse(_ShellOutput, given, "input", "The output of a shell_call")
        lines.append(result.stdout.removesuffix("\n"))
        if result.stderr:
            lines.append("stderr: " + result.stderr.removesuffix("\n"))
        if result.outcome.type == "timeout":
            lines.append("It timed out.")
        else:
            lines.append(f"exit code: {result.outcome.exit_code}")
    return "\n".join(filter(None, lines))


def _agent_text(content: str | list[Any] | None) -> str:
    """What Codex takes for encrypted is the argument of a call, as the model wrote it."""
    if not isinstance(content, list):
        return _text(content)
    is_sealed = [isinstance(part, dict) and "encrypted_content" in part for part in content]
    pairs = zip(content, is_sealed, strict=True)
    return _text([{"text": part["encrypted_content"]} if sealed else part for part, sealed in pairs])
