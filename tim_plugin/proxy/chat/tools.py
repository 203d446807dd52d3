"""The tools of one request."""

from collections.abc import Mapping, Sequence
from typing import Any

import jsonschema
import referencing

from tim_plugin.proxy.chat.tool_format import Call, ToolFormat
from tim_plugin.proxy.errors import unsupported


class Tools:
    def __init__(self, tools: Sequence[Mapping[str, Any]], form: ToolFormat | None) -> None:
        if tools and form is None:
            raise unsupported(
                "tools",
                "The model's chat template does not list tools, or writes calls in a form that cannot be read back. "
                "Use a template that does",
            )
        self._form = form if tools else None
        functions = [tool["function"] for tool in tools]
        self._schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        self._strict = {function["name"] for function in functions if function.get("strict")}

    def read(self, text: str) -> tuple[int, list[Call]]:
        """Where the calls in `text` start, and the calls. A call that breaks a `strict` schema stays text."""
        if self._form:
            start, calls = self._form.read(text, self._schemas)
            if all(map(self._fits, calls)):
                return start, calls
        return len(text), []

    def _fits(self, call: Call) -> bool:
        if call.name not in self._strict:
            return True
        # The empty registry keeps a remote $ref from being fetched.
        validator = jsonschema.Draft202012Validator(self._schemas[call.name], registry=referencing.Registry())
        try:
            return validator.is_valid(call.arguments)
        except Exception as error:  # a malformed schema fails in many ways
            raise unsupported("tools", f"The strict schema of {call.name!r} cannot be checked: {error}") from None
