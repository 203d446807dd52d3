"""A conversation's tools. The model knows each as a function, whatever type the client knows it as."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

from pydantic_core import to_json

from tim_plugin.proxy.api.request import Json, choose_tools
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.limits import MAX_TOOLS


class ToolKey(NamedTuple):
    """A tool as the client knows it."""

    name: str
    kind: str = "function"
    namespace: str | None = None


@dataclass(frozen=True)
class Tool:
    """A deferred tool is kept from the model until the conversation loads it."""

    key: ToolKey
    description: str
    parameters: Json
    strict: bool = False
    is_deferred: bool = False

    def as_function(self, name: str) -> Json:
        """Returns it as chat templates take it."""
        function = {"name": name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class Choice(NamedTuple):
    """The fields of `Ask` and `Demand` of the same names."""

    tools: list[Json]
    added_tools: list[Json]
    callable: list[str]


class Toolbox:
    """The template lists tools at the top of the prompt, so a change to that list would fork the trajectory.

    A change that comes after a reply, which is `is_late`, is therefore told to the model in a message instead.
    """

    def __init__(self, tools: Iterable[Tool], defers: bool = True) -> None:
        self._names: dict[ToolKey, str] = {}
        self._tools: dict[str, Tool] = {}
        self._listed: dict[str, Tool] = {}
        self._available: dict[str, Tool] = {}
        self._chosen: set[str] = set()
        tools = list(tools)
        for tool in sorted(tools, key=lambda tool: tool.key.namespace is not None):  # so that these keep their names
            self._register(tool)
        self.add([tool for tool in tools if not (tool.is_deferred and defers)], is_late=False)

    def add(self, tools: Sequence[Tool], is_late: bool) -> str:
        """Returns what to tell the model, if anything."""
        # With no tool in its list, a template does not say how to call one.
        is_listed = not is_late or not self._listed
        added = {self._register(tool): tool for tool in tools}
        self._available |= added
        if is_listed:
            self._listed |= added
        if not is_late or not added:
            return ""
        definitions = [to_json(tool.as_function(name)).decode() for name, tool in added.items()]
        return "\n".join(["You can now call these tools:", *definitions])

    def remove(self, tools: Sequence[Tool], is_late: bool) -> str:
        """Returns what to tell the model, if anything."""
        names = [name for tool in tools if self._available.pop(name := self._names[tool.key], None)]
        if is_late and names:
            return f"You can no longer call these tools: {', '.join(names)}."
        for name in names:
            self._listed.pop(name, None)
        return ""

    @property
    def known(self) -> list[Tool]:
        """This includes tools that are deferred or have been removed."""
        return list(self._tools.values())

    def name_of(self, key: ToolKey) -> str:
        """Returns the model's name for a tool."""
        return self._names.get(key, key.name)

    def names_of(self, keys: Iterable[ToolKey]) -> list[str]:
        """A key of the kind `namespace` stands for all the tools in it."""
        names: list[str] = []
        for key in keys:
            members = [name for own, name in self._names.items() if key == ToolKey(own.namespace or "", "namespace")]
            names += members or [self.name_of(key)]
        return names

    def key_of(self, name: str) -> ToolKey:
        """Call this after `choose`.

        A call of a tool that the model was not offered goes to the client as a function's.
        """
        return self._tools[name].key if name in self._chosen else ToolKey(name)

    def choose(self, mode: object, names: Sequence[object] | None) -> Choice:
        available = [tool.as_function(name) for name, tool in self._available.items()]
        offered, demanded = choose_tools(available, mode, names)
        self._chosen = {tool["function"]["name"] for tool in offered}
        if mode != "none":
            self._chosen |= self._listed.keys() - self._available.keys()
        listed = [tool.as_function(name) for name, tool in self._listed.items() if name in self._chosen]
        added = [
            tool.as_function(name)
            for name, tool in self._available.items()
            if name in self._chosen and tool != self._listed.get(name)
        ]
        return Choice(listed, added, demanded)

    def _register(self, tool: Tool) -> str:
        """A tool has its own name, unless another has taken that."""
        key = tool.key
        if key not in self._names:
            if len(self._names) >= MAX_TOOLS:
                raise ApiError(400, f"A conversation has at most {MAX_TOOLS} tools.", param="tools")
            qualified = f"{key.namespace or key.kind}__{key.name}"
            candidates = chain([key.name, qualified], (f"{qualified}_{number}" for number in count(2)))
            self._names[key] = next(name for name in candidates if name not in self._tools)
        self._tools[self._names[key]] = tool
        return self._names[key]


def object_schema(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def field_schema(kind: str, description: str, **further: object) -> Json:
    return {"type": kind, "description": description, **further}
