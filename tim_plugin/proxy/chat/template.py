"""A model's own tokenizer and chat template, and what a few trial conversations reveal about them."""

import functools
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tim_plugin.errors import TimError
from tim_plugin.hf.types import Tokenizer
from tim_plugin.proxy.chat.codec import Codec
from tim_plugin.proxy.chat.reasoning import Think, find_think
from tim_plugin.proxy.chat.roles import Roles, find_roles
from tim_plugin.proxy.chat.tool_style import ToolStyle
from tim_plugin.proxy.chat.trials import ANSWER, ANSWERED, ASKED, Messages, Trials
from tim_plugin.proxy.chat.vision import Vision
from tim_plugin.proxy.errors import ApiError, unsupported


class Template:
    """`stop_ids` are the model's end-of-sequence ids; the template's end-of-turn tokens join them.

    Attributes:
        reasons: whether the template knows the `think` tags.
        reasoning_field: the key under which it takes a message's reasoning, if not in the text.
        lead, trail: what it writes before an answer's text, and from there to the stop token.
        role_ids: the stop ids that end a turn by starting the next.
        past_end_id: what it ends an earlier answer with, if not with the same token as the last.
        tool_style: None if tools are refused, for the reason in `no_tools`.
        vision: None if images are refused, for the reason in `no_images`.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: Collection[int] = (), options: Mapping[str, object] | None = None
    ):
        if not tokenizer.chat_template:
            raise TimError(
                "the tokenizer has no chat template. Use an instruct model, or pass one with --chat-template"
            )
        self._tokenizer = tokenizer
        self._options = dict(options or {})
        self._source = str(tokenizer.chat_template)
        asking, trial = self._first_renderings()
        if ANSWER not in trial:
            raise TimError("the chat template leaves out the assistant's earlier messages")
        think = find_think(self._source, asking[-200:])
        self.reasons = think is not None
        self.think = think or Think()

        # Some tokenizers do not mark their role tokens as special.
        tags = (self.think.open, self.think.close)
        reserved = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1
            and (token.special or (token.content in trial and token.content not in tags))
        }
        self.codec = Codec(tokenizer, reserved)
        declared = {*stop_ids, tokenizer.eos_token_id} - {None}
        self.trials = Trials(self.render, self.think, self.codec, declared)
        try:
            self.lead, self.trail = self.trials.text_frame()
        except ApiError as error:
            raise TimError(f"a conversation that ends with an answer cannot be rendered. {error}") from None
        self.tool_style: ToolStyle | None = None
        self.no_tools = ""
        try:
            self.tool_style = self.trials.tool_style()
        except TimError as error:
            self.no_tools = str(error)
        self.reasoning_field = self.trials.reasoning_field(self.tool_style)
        self.stop_ids = frozenset(declared | {self.codec.added[stop] for stop in self.trials.stops})
        self.role_ids = frozenset(self.codec.added[stop] for stop in self.trials.role_stops)
        self.past_end_id = self.codec.added.get(self.trials.past_end)
        self._roles: dict[tuple[bool, bool], Roles] = {}
        self.vision: Vision | None = None
        self.no_images = "the model takes none"

    def take_images(self, processor: Any, options: Mapping[str, Any]) -> None:
        """Accepts images from now on, if the template fits the model's processor."""
        try:
            self.vision = Vision(processor, options, self.render)
        except TimError as error:
            self.no_images = str(error)

    @property
    def image_support(self) -> str:
        """Describes it for the start-up message."""
        return "yes" if self.vision else f"refused, since {self.no_images}"

    def translate_roles(self, messages: Messages, has_tools: bool) -> Messages:
        """Returns the messages with only the roles that the template shows, in the places where it does."""
        writer = self.tool_style.writer if self.tool_style else None  # start-up may yet refuse its tools
        key = (writer is not None, has_tools)
        if key not in self._roles:
            self._roles[key] = find_roles(self.render, writer, has_tools)
        return self._roles[key].translate(messages)

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        tools: Sequence[Mapping[str, object]] = (),
        generation_prompt: bool = True,
        **options: object,
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [self._blanks | dict(message) if message["role"] == "assistant" else message for message in messages],
                tools=list(tools) or self._no_tools,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self._options | options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The model's chat template refused the messages: {str(error)[:500]}"
            raise ApiError(400, message, param="messages") from None

    def _first_renderings(self) -> tuple[str, str]:
        """Returns the renderings of a question and of a conversation.

        Some templates need empty values for no tools or no reasoning.
        """
        errors = []
        for no_tools, blanks in ((None, {}), (list[object](), {}), (None, {"reasoning_content": ""})):
            self._no_tools = no_tools
            self._blanks = dict[str, object](blanks)
            try:
                return self.render([ASKED]), self.render([ASKED, ANSWERED, ASKED])
            except ApiError as error:
                errors.append(error)
        raise TimError(f"a plain conversation cannot be rendered. {errors[0]}")

    @functools.cached_property
    def ends(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the stop token after an answer, and the one after a call."""
        after_call = self.trials.call_stop(self.tool_style.writer) if self.tool_style else ""
        answer, call = (self.encode(stop) for stop in (self.trials.stop_after([ANSWERED, ASKED]), after_call))
        answer = answer or tuple(sorted(self.stop_ids)[:1])
        return answer, call or answer

    @property
    def tool_support(self) -> str:
        """Describes it for the start-up message."""
        if not self.tool_style:
            return f"refused, for the chat template: {self.no_tools}"
        if self.tool_style.lists_tools:
            return "yes"
        return "refused unless a system message describes them, which the chat template does not"

    def has_option(self, name: str) -> bool:
        return name.isidentifier() and bool(re.search(rf"\b{name}\b", self._source))

    def takes_effort(self, level: str) -> bool:
        """Some templates know only a few levels, and refuse the others."""
        if not self.has_option("reasoning_effort"):
            return False
        try:
            self.render([ASKED], reasoning_effort=level)
        except ApiError:
            return False
        return True

    def check_options(self, options: Collection[str]) -> None:
        """A client may set the template's own variables, and none of the renderer's."""
        for name in options:
            ours = {"messages", "generation_prompt", "strftime_now", "self", "conversations"}
            ours |= {*inspect.signature(self._tokenizer.apply_chat_template).parameters}
            if name in ours or not self.has_option(name):
                raise unsupported("chat_template_kwargs", f"The chat template has no option {name[:100]!r}")

    def escape(self, value: Any) -> Any:
        """Escapes text or JSON so that a special token spelled out in it is encoded as ordinary text."""
        if isinstance(value, str):
            return self.codec.escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape, value))
        return value

    def encode(self, text: str, starts_prompt: bool = False) -> tuple[int, ...]:
        return self.codec.encode(text, starts_prompt)

    def decode(self, ids: Sequence[int]) -> str:
        return self.codec.decode(ids)
