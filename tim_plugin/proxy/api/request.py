"""What the protocols' requests have in common."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import to_json

from tim_plugin.proxy.api.fields import check_other
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat_request import ChatRequest
from tim_plugin.proxy.errors import ApiError, unsupported
from tim_plugin.proxy.limits import MAX_CHOICES, MAX_STOPS, MAX_TOOLS, MAX_TOP
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.turns import Turn

Json = dict[str, Any]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Count = Annotated[int, Field(ge=1)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP)]
ToolList = Annotated[list[Json], Field(max_length=MAX_TOOLS)]
Effort = Annotated[str, Field(pattern=r"^\w{1,32}$")]
NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_Model = TypeVar("_Model", bound=BaseModel)
# What OpenAI reports for a log-prob that it cannot.
_NO_LOG_PROB = -9999.0


class ApiRequest(BaseModel):
    """A protocol translates its request into a `ChatRequest`, and the turns into its reply and that reply's events."""

    model_config = ConfigDict(allow_inf_nan=False, strict=True)

    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**62), lt=2**62)
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        given = {key: value for key, value in given.items() if value is not None}
        own = cls.model_fields
        for key, value in given.items():
            if key not in own:
                check_other(key, value)
        return given

    @classmethod
    def read(cls, body: bytes, session: Session) -> "tuple[ApiRequest, ChatRequest]":
        try:
            request = cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
            chat_request = request.to_chat_request(session)
        except ValidationError as error:
            problem = max(error.errors(include_input=False)[:4], key=lambda found: len(found["loc"]))
            param = ".".join(map(str, problem["loc"]))[:200] or None
            raise ApiError(400, f"{param or 'The body'}: {problem['msg']}.", param=param) from None
        given = {
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k and max(request.top_k, 0),
        }
        chat_request.sampling = {key: value for key, value in given.items() if value is not None}
        chat_request.seed = request.seed
        chat_request.options = request.chat_template_kwargs
        chat_request.images = session.read_images(chat_request.messages)
        return request, chat_request

    def to_chat_request(self, session: Session) -> ChatRequest:
        """The fields of this class are left out."""
        raise NotImplementedError

    def answer(self, model: str, turns: Sequence[Turn], template: Template) -> Json:
        raise NotImplementedError

    def events(self, whole: Json) -> bytes:
        """Returns the stream that adds up to the reply `whole`."""
        raise NotImplementedError


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event)) for event in events)


def parse(model: type[_Model], given: object, param: str, where: str) -> _Model:
    """Returns a part of the request's `param`, in which null is no value. `where` names the part in an error."""
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value is not None}
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        field = ".".join(map(str, problem["loc"]))[:200]
        raise ApiError(400, ": ".join(filter(None, (where, field, problem["msg"]))) + ".", param=param) from None


def choose_tools(
    tools: list[Json], mode: object, names: Sequence[object] | None = None
) -> tuple[list[Json], list[str]]:
    """Returns the tools to show, and those of which one has to be called.

    `names` are the ones that the request allows.
    """
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise ApiError(400, f"tools[{index}] needs a function with a name.", param="tools")
        if not isinstance(function.get("parameters") or {}, dict):
            raise ApiError(400, f"The parameters of tools[{index}] are not a JSON schema.", param="tools")
    known = [tool["function"]["name"] for tool in tools]
    if mode not in ("auto", "none", "required"):
        raise unsupported("tool_choice", "It can be auto, none, required, or name tools that the client runs")
    if unknown := [name for name in names or () if name not in known]:
        raise ApiError(400, f"tool_choice names {str(unknown[0])[:100]!r}, which is not in tools.", param="tool_choice")
    allowed = [name for name in known if names is None or name in names]
    if mode == "required" and not allowed:
        raise ApiError(400, "tool_choice demands a call, but there is no tool.", param="tool_choice")
    if mode == "required":
        return tools, allowed
    return [tool for tool in tools if mode == "auto" and tool["function"]["name"] in allowed], []


def output_schema(form: Mapping[str, Any], param: str) -> Json | None:
    """Reads the schema from a `response_format` or its like, with the schema in it or one level down."""
    kind = form.get("type", "text")
    nested = form.get("json_schema")
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    schema = (nested if isinstance(nested, dict) else form).get("schema")
    if kind != "json_schema" or not isinstance(schema, dict):
        raise unsupported(param, "It can be text, json_object, or json_schema with a schema")
    return schema


def token_log_probs(turn: Turn, template: Template, top: int, no_bytes: list[int] | None = None) -> list[Json]:
    """A forced token was certain, so its log-prob is 0. `no_bytes` stands for those of a part of a character."""

    def entry(token: int, value: float) -> Json:
        text = template.decode([token])
        raw = no_bytes if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": value if math.isfinite(value) else _NO_LOG_PROB, "bytes": raw}

    sample = turn.sample
    entries = []
    for token, value, likeliest in zip(sample.ids, sample.log_probs, sample.top, strict=True):
        others = [entry(other, log_prob) for log_prob, other in (likeliest or [(value, token)])[:top]]
        entries.append(entry(token, value) | {"top_logprobs": others})
    return entries
