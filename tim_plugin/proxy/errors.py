"""What the proxy answers when it cannot serve a request."""

from tim_plugin.log import logger

# Past this many names, a client is making them up.
_MOST_WARNINGS = 256
_warned: set[str] = set()
CONTEXT_FULL = "context_length_exceeded"
UNSUPPORTED = "unsupported_parameter"


class ApiError(Exception):
    """`may_pass` tells that the same request may succeed later."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None, may_pass: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.may_pass = may_pass


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} cannot be honoured. {reason}.", UNSUPPORTED, param)


def context_full(limit: int, taken: int | str) -> ApiError:
    # Agents that compact their history look for OpenAI's words, or for Anthropic's.
    message = f"This model's maximum context length is {limit} tokens, and the prompt is too long: it takes {taken}."
    return ApiError(400, message, CONTEXT_FULL, "messages")


def warn_once(name: str, message: str) -> None:
    if name not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(name)
        logger.warning(message)
