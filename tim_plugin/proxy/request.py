"""The body of a chat completion request, and errors in OpenAI's shape. What cannot be honoured is refused here."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tim_plugin.proxy.limits import MAX_CHOICES, MAX_STOPS

_BIASED = "It would make the engine sample from another distribution than the trainer scores"
_CONSTRAINED = f"It needs constrained decoding. {_BIASED}"
# A parameter, the values at which it does nothing, and why no other is possible.
_NEUTRAL: dict[str, tuple[tuple[Any, ...], str]] = {
    "frequency_penalty": ((0,), _BIASED),
    "presence_penalty": ((0,), _BIASED),
    "repetition_penalty": ((1,), _BIASED),
    "min_p": ((0,), _BIASED),
    "logit_bias": (({},), _BIASED),
    "response_format": (({"type": "text"},), _CONSTRAINED),
    "parallel_tool_calls": ((True,), _CONSTRAINED),
    "top_logprobs": ((0,), "Only the sampled token's log-prob is recorded"),
    "modalities": ((["text"],), "Only text is served"),
    "store": ((False,), "A session's trajectories are all that is stored"),
    "service_tier": (("auto", "default"), "There is one tier"),
}
# Labels for OpenAI's own books, with no bearing on a reply.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} cannot be honoured. {reason}.", "unsupported_parameter", param)


class Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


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
    def _read_role(cls, role: Any) -> Any:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _read_content(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise unsupported("messages", "Only text parts are served, not images, audio or files")
        return "\n".join(part["text"] for part in content)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(_Strict):
    messages: list[Message] = Field(min_length=1)
    model: str = ""
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**62), lt=2**62)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=MAX_STOPS)
    logprobs: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_rest(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for key, value in given.items():
            if value is None or key in _LABELS:
                continue
            if key in cls.model_fields:
                kept[key] = [value] if key == "stop" and isinstance(value, str) else value
            elif key not in _NEUTRAL:
                raise unsupported(key[:100], "The proxy has no such parameter")
            elif value not in _NEUTRAL[key][0]:
                raise unsupported(key, _NEUTRAL[key][1])
        return kept

    @model_validator(mode="after")
    def _check_tools(self) -> "ChatRequest":
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", f"Only 'auto' and 'none' are served. {_CONSTRAINED}")
        for index, tool in enumerate(self.tools):
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ApiError(400, f"tools[{index}] needs a function with a name.", param="tools")
            if not isinstance(function.get("parameters") or {}, dict):
                raise ApiError(400, f"The parameters of tools[{index}] are not a JSON schema.", param="tools")
        if self.tool_choice == "none":
            self.tools = []
        return self


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:200] or None
        raise ApiError(400, f"{param or 'The body'}: {problem['msg']}.", param=param) from None
