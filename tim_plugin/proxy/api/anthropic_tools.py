"""Anthropic's types of tool that a client runs by itself, as functions."""

from collections.abc import Sequence

from pydantic import BaseModel

from tim_plugin.proxy.api.request import NO_PARAMETERS, Json, parse
from tim_plugin.proxy.api.toolbox import Tool, Toolbox, ToolKey, field_schema, object_schema
from tim_plugin.proxy.errors import ApiError, unsupported

_PATH = field_schema("string", "The path of the file or the directory.")
_EDITS = ["view", "create", "str_replace", "insert"]
_EDIT_FIELDS = {
    "view_range": field_schema(
        "array", "For view: the first and last line, from 1. -1 is the end.", items={"type": "integer"}
    ),
    "file_text": field_schema("string", "For create: the whole content."),
    "old_str": field_schema("string", "For str_replace: text that stands in the file exactly once."),
    "new_str": field_schema("string", "For str_replace: the text to put in its place."),
    "insert_line": field_schema("integer", "For insert: the line after which to insert. 0 is the start."),
}
_INSERT_TEXT = {"insert_text": field_schema("string", "For insert: the text.")}
# Before text_editor_20250728, `insert` takes its text as `new_str`.
_INSERT_NEW_STR = {"new_str": field_schema("string", "For str_replace and insert: the new text.")}


def _command(names: list[str]) -> Json:
    return {"command": field_schema("string", "What to do.", enum=names)}


def _editor(commands: list[str], insert: Json) -> tuple[str, Json]:
    description = "Shows a file or lists a directory, creates a file, or edits one."
    return description, object_schema(_command(commands) | {"path": _PATH}, _EDIT_FIELDS | insert)


_BASH = (
    "Runs a command in a bash shell, which keeps its state from one call to the next.",
    object_schema(
        {},
        {
            "command": field_schema("string", "The command line. Needed unless the shell is restarted."),
            "restart": field_schema("boolean", "Whether to start a fresh shell instead."),
        },
    ),
)
# Anthropic's models are trained on these tools, so a request gives only their types and names.
_PREDEFINED = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _editor([*_EDITS, "undo_edit"], _INSERT_NEW_STR),
    "text_editor_20250124": _editor([*_EDITS, "undo_edit"], _INSERT_NEW_STR),
    "text_editor_20250429": _editor(_EDITS, _INSERT_NEW_STR),
    "text_editor_20250728": _editor(_EDITS, _INSERT_TEXT),
    "memory_20250818": (
        "Reads and writes your notes, which are files under /memories and outlast this conversation.",
        object_schema(
            _command([*_EDITS, "delete", "rename"]),
            {
                "path": _PATH,
                **_EDIT_FIELDS,
                **_INSERT_TEXT,
                "old_path": field_schema("string", "For rename: the present path."),
                "new_path": field_schema("string", "For rename: the new path."),
            },
        ),
    ),
    "wait_20261101": (
        "Waits until a call that is still running has a result.",
        object_schema({}, {"timeout_seconds": field_schema("integer", "The longest to wait.")}),
    ),
}


class _Definition(BaseModel):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = {}
    strict: bool = False
    defer_loading: bool = False
    max_wait_seconds: int | None = None


class _Change(BaseModel):
    """The `tool` of a block that adds or removes one."""

    type: str
    name: str = ""
    definition: Json = {}


def read_toolbox(definitions: Sequence[Json]) -> Toolbox:
    """Nothing here could run a hosted search for tools, so with one the model gets the deferred tools at once."""
    tools = [
        _read(given, "tools", f"tools[{index}]")
        for index, given in enumerate(definitions)
        if not str(given.get("type")).startswith("tool_search_tool_")
    ]
    return Toolbox(tools, defers=len(tools) == len(definitions))


def change_tools(toolbox: Toolbox, block: Json, is_late: bool) -> str:
    """Applies a tool_addition or a tool_removal, and returns what to tell the model."""
    change = parse(_Change, block.get("tool"), "messages", f"The tool of a {block['type']}")
    if change.type == "tool_definition" and block["type"] == "tool_addition":
        tools = [_read(change.definition, "messages", "The definition in a tool_addition")]
    elif change.type == "tool_reference":
        tools = [tool for tool in toolbox.known if tool.key.name == change.name]
    else:
        raise unsupported("messages", f"A {block['type']} of the type {change.type[:100]!r} is not served")
    if not tools:
        raise ApiError(400, f"A message refers to {change.name[:100]!r}, which is not in tools.", param="messages")
    if block["type"] == "tool_addition":
        return toolbox.add(tools, is_late)
    return toolbox.remove(tools, is_late)


def _read(given: Json, param: str, where: str) -> Tool:
    if isinstance(function := given.get("function"), dict):  # as a thread in a journal of format 1 has it
        given = function | {"input_schema": function.get("parameters")}
    definition = parse(_Definition, given, param, where)
    if definition.type in ("custom", "function"):
        description = definition.description
        parameters = definition.input_schema or NO_PARAMETERS
    elif definition.type in _PREDEFINED:
        description, parameters = _PREDEFINED[definition.type]
    else:
        reason = "Only tools that the client runs by itself and that return text are served"
        raise unsupported(param, f"{where} is of the type {definition.type[:100]!r}. {reason}")
    if not definition.name:
        raise ApiError(400, f"{where} needs a name.", param=param)
    if definition.max_wait_seconds:
        description += f" One wait lasts at most {definition.max_wait_seconds} seconds."
    return Tool(ToolKey(definition.name), description, parameters, definition.strict, definition.defer_loading)
