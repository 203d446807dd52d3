"""The tools of one request."""

from collections.abc import Mapping, Sequence
from typing import Any

from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.schemas import fits
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tool_format import Call, Section, read_sections
from tim_plugin.proxy.errors import unsupported


class Tools:
    """The template lists `tools`. The conversation itself has told the model of the `added` ones."""

    def __init__(
        self, tools: Sequence[Mapping[str, Any]], template: Template, added: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self._listed = [tool["function"]["name"] for tool in tools]
        tools = [*tools, *added]
        if tools and template.tool_style is None:
            fix = "Pass another with --chat-template"
            raise unsupported("tools", f"The model's chat template cannot serve them: {template.no_tools}. {fix}")
        self._style = template.tool_style if tools else None
        functions = [tool["function"] for tool in tools]
        self.schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        self._strict = {function["name"] for function in functions if function.get("strict")}

    def check_shown(self, messages: Sequence[Message]) -> None:
        """Checks that the model will learn of them, from the template or else from the agent's own words."""
        if self._style and not self._style.lists_tools:
            told = "\n".join(message.content for message in messages if message.role == "system")
            if missing := [name for name in self._listed if name not in told]:
                fix = f"Describe {missing[0][:100]!r} in a system message, or pass another with --chat-template"
                raise unsupported("tools", f"The model's chat template does not list them. {fix}")

    def read(self, text: str) -> list[Section]:
        """Returns the calls in `text`. If one breaks a `strict` schema, all stay text."""
        if self._style:
            sections = read_sections(self._style.reader, text, self.schemas)
        else:
            sections = []
        strict = [call for section in sections for call in section.calls if call.name in self._strict]
        return sections if all(map(self.fit, strict)) else []

    def fit(self, call: Call) -> bool:
        return call.name in self.schemas and fits(call.arguments, self.schemas[call.name], "tools")
