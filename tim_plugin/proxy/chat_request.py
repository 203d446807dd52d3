"""What a client asks for, whichever protocol it speaks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.vision import PromptImage


@dataclass(frozen=True)
class OutputConstraint:
    """What a reply has to be like.

    Attributes:
        callable: it has to call a tool, one of these.
        single: it may make one call at most.
        schema: its text has to be JSON that fits this. `schema_param` is the request's name for that.
        prefill: its text has to start with this.
        budget: it may reason for this many tokens.
    """

    callable: Sequence[str] = ()
    single: bool = False
    schema: Mapping[str, Any] | None = None
    schema_param: str = "response_format"
    prefill: str = ""
    budget: int | None = None


class Stored(NamedTuple):
    """A conversation that is kept with its reply under a name, for a later request to go on from.

    `tools` are in whichever form its protocol reads them back.
    """

    name: str
    messages: list[Message]
    tools: list[dict[str, Any]]


@dataclass
class ChatRequest:
    """Attributes:
    raw: a prompt to go on from, as text or ids, in place of `messages`.
    added_tools: those that a message has told the model of, and that the template does not list.
    options: the chat template's own variables.
    thinking, effort: whether and how hard to reason, for a template that has a say in it.
    sampling: the fields of `Sampling` that the request gives.
    top: how many of the likeliest tokens to report at each position.
    images: those that the messages hold, by their digests.
    """

    messages: Sequence[Message] = ()
    raw: str | Sequence[int] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    added_tools: Sequence[Mapping[str, Any]] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    thinking: bool | None = None
    effort: str | None = None
    constraint: OutputConstraint = OutputConstraint()
    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    top: int = 0
    stored: Stored | None = None
    images: Mapping[str, PromptImage] = field(default_factory=dict)
