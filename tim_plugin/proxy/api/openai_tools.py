"""OpenAI's types of tool that a client runs by itself, as functions, and their calls in the client's form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from tim_plugin.proxy.api.request import NO_PARAMETERS, Json, parse
from tim_plugin.proxy.api.toolbox import Tool, ToolKey, field_schema, object_schema
from tim_plugin.proxy.errors import ApiError, unsupported, warn_once
from tim_plugin.proxy.session import Session

_TEXTS = {"items": {"type": "string"}}
_TIMEOUT = field_schema("integer", "The time limit, in milliseconds.")
_CUSTOM = object_schema({"input": field_schema("string", "The tool's whole input, as plain text.")})
_SEARCH = object_schema({"query": field_schema("string", "What the tool should be able to do.")})
# OpenAI's models are trained on these tools, so a request names only their types.
_PREDEFINED = {
    "shell": (
        "Runs shell commands, one after the other, and returns the output and the exit code of each.",
        object_schema(
            {"commands": field_schema("array", "The command lines.", **_TEXTS)},
            {"timeout_ms": _TIMEOUT, "max_output_length": field_schema("integer", "The most characters to return.")},
        ),
    ),
    "local_shell": (
        "Runs a program, and returns its output.",
        object_schema(
            {"command": field_schema("array", 'The program and its arguments, as in ["bash", "-c", "ls"].', **_TEXTS)},
            {
                "env": field_schema("object", "Environment variables.", additionalProperties={"type": "string"}),
                "working_directory": field_schema("string", "Where to run it."),
                "user": field_schema("string", "Whom to run it as."),
                "timeout_ms": _TIMEOUT,
            },
        ),
    ),
    "apply_patch": (
        "Creates, changes or deletes one file.",
        object_schema(
            {
                "type": field_schema("string", "What to do.", enum=["create_file", "update_file", "delete_file"]),
                "path": field_schema("string", "The file's path."),
            },
            {
                "diff": field_schema(
                    "string",
                    "To create: each line of the file after a +. To update: hunks that start with a line @@, in which "
                    "each line starts with a space if it stays, - if it goes and + if it is new.",
                )
            },
        ),
    ),
}
_WEB_SEARCH = "web_search"


class _Grammar(BaseModel):
    syntax: str = ""
    definition: str = ""


class _Format(_Grammar):
    grammar: _Grammar | None = None  # where chat completions have it


class _Skill(BaseModel):
    name: str
    description: str
    path: str


class _Environment(BaseModel):
    type: str = "local"
    skills: list[Json] | None = None


class _Definition(BaseModel):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    defer_loading: bool = False
    format: _Format = _Format()
    execution: str = "server"
    environment: _Environment = _Environment()
    tools: list[Json] = []


def read_tools(definitions: Sequence[Json], param: str) -> list[Tool]:
    """Reads the Responses API's definitions. A hosted tool is refused, unless the model can do without it."""
    hosted_web = [given for given in definitions if str(given.get("type")).startswith(_WEB_SEARCH)]
    tools: list[Tool] = []
    for index, given in enumerate(definitions):
        # Coding agents offer a web search to every model, by default.
        if given in hosted_web and len(hosted_web) < len(definitions):
            warn_once(_WEB_SEARCH, "A request offers web_search, which only OpenAI can run. The model does not get it.")
        elif not is_hosted_search(given):
            tools += _read(given, param, f"{param}[{index}]")
    return tools


def is_hosted_search(given: Json) -> bool:
    """Nothing here could run such a search for tools, so the model gets the deferred ones at once."""
    return given.get("type") == "tool_search" and given.get("execution") != "client"


def custom_tool(given: Json, param: str, where: str) -> Tool:
    (tool,) = _read(given | {"type": "custom"}, param, where)
    return tool


def client_arguments(kind: str, arguments: Mapping[str, Any]) -> Json:
    """Returns the arguments that the client's type of call has a place for, with those that it cannot do without."""
    if kind == "custom":
        return {"input": arguments.get("input")}
    if kind not in _PREDEFINED:
        return dict(arguments)
    known = _PREDEFINED[kind][1]["properties"]
    kept = {key: arguments[key] for key in known if arguments.get(key) is not None}
    if kind == "local_shell":
        return {"type": "exec", "env": {}} | kept
    if kind == "apply_patch":
        diff = kept.pop("diff", "")
        return kept if kept.get("type") == "delete_file" else kept | {"diff": diff}
    return kept


def model_arguments(session: Session, call_id: str, kind: str, sent: Mapping[str, Any]) -> Json:
    """Returns the arguments of a call that the client sends back, as the model wrote them unless the client changed
    them.
    """
    arguments = client_arguments(kind, sent)
    call = session.history.echoes.call(call_id)
    if call and client_arguments(kind, call.arguments) == arguments:
        return dict(call.arguments)
    return arguments


def _read(given: Json, param: str, where: str) -> Iterator[Tool]:
    definition = parse(_Definition, given, param, where)
    kind = definition.type
    if kind in ("function", "custom", "namespace") and not definition.name:
        raise ApiError(400, f"{where} needs a name.", param=param)
    if kind == "function" or (kind == "custom" and "parameters" in given):
        parameters = definition.parameters or NO_PARAMETERS
        key = ToolKey(definition.name)
        yield Tool(key, definition.description, parameters, definition.strict, definition.defer_loading)
    elif kind == "custom":
        # Strict, as are those below: a call that lacks a required argument has no form that the client could take.
        yield Tool(
            ToolKey(definition.name, kind), _describe_custom(definition), _CUSTOM, True, definition.defer_loading
        )
    elif kind == "namespace":
        yield from _read_namespace(definition, param, where)
    elif kind == "tool_search" and definition.execution == "client":
        description = definition.description or "Finds further tools, which you can then call."
        yield Tool(ToolKey(kind, kind), description, definition.parameters or _SEARCH)
    elif kind in _PREDEFINED and definition.environment.type == "local":
        description, parameters = _PREDEFINED[kind]
        for given_skill in definition.environment.skills or ():
            skill = parse(_Skill, given_skill, param, f"A skill of {where}")
            description += f"\nThe skill {skill.name} is in {skill.path}: {skill.description}"
        yield Tool(ToolKey(kind, kind), description, parameters, strict=True)
    else:
        reason = "Only tools that the client runs by itself and that return text are served"
        raise unsupported(param, f"{where} is of the type {kind[:100]!r}. {reason}")


def _read_namespace(namespace: _Definition, param: str, where: str) -> Iterator[Tool]:
    about = f" {namespace.description}" if namespace.description else ""
    for index, member in enumerate(namespace.tools):
        if member.get("type", "function") not in ("function", "custom"):
            raise ApiError(400, f"{where}.tools[{index}] has to be a function or a custom tool.", param=param)
        (tool,) = _read(member, param, f"{where}.tools[{index}]")
        description = f"{tool.description}\n\nIt is in the namespace {namespace.name}.{about}".lstrip()
        yield replace(tool, key=tool.key._replace(namespace=namespace.name), description=description)
        about = ""  # once is enough


def _describe_custom(definition: _Definition) -> str:
    grammar = definition.format.grammar or definition.format
    parts = [definition.description, "Pass the tool's raw input as the argument `input`."]
    if grammar.definition:
        parts.append(f"That text has to follow this {grammar.syntax} grammar:\n{grammar.definition}")
    return "\n\n".join(filter(None, parts))
