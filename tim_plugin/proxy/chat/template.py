"""A model's own tokenizer and chat template, and what a few trial conversations reveal about them."""

import copy
import inspect
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tim_plugin.errors import TimError
from tim_plugin.hf.types import Tokenizer
from tim_plugin.proxy.chat.reasoning import END_THINK, THINK, split_opening
from tim_plugin.proxy.chat.tool_format import learn_tool_format
from tim_plugin.proxy.errors import ApiError, unsupported

# Text is encoded separately on either side of this. No client can know it.
_BREAK = f"@{secrets.token_hex(8)}@"
_ANSWER = "TrialAnswer"
# From this many characters on, encoding has to let other threads run, which only the wrapper does.
_LONG_TEXT = 10_000


class Template:
    """`stop_ids` are the model's end-of-sequence ids; the template's end-of-turn token joins them."""

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: Collection[int] = (), options: Mapping[str, object] | None = None
    ):
        if not tokenizer.chat_template:
            raise TimError(
                "the tokenizer has no chat template. Use an instruct model, or pass one with --chat-template"
            )
        self._tokenizer, self._options = tokenizer, dict(options or {})
        # transformers' wrapper takes longer than the encoding of a message. A copy has no truncation set by others.
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        self._source = str(tokenizer.chat_template)
        self.reasons = THINK in self._source or END_THINK in self._source
        self.has_reasoning_field = "reasoning_content" in self._source
        turns = [{"role": "user", "content": "TrialQuestion"}, {"role": "assistant", "content": _ANSWER}]
        try:
            asking, trial = self.render(turns[:1]), self.render([*turns, turns[0]])
        except ApiError as error:
            raise TimError(f"a plain conversation cannot be rendered. {error}") from None
        if _ANSWER not in trial:
            raise TimError("the chat template leaves out the assistant's earlier messages")
        header, asking = split_opening(trial.partition(_ANSWER)[0])[0], split_opening(asking)[0]
        if header != asking and header.startswith(asking):
            raise TimError(
                f"the chat template has the model open its answer with {header[len(asking) :]!r}. "
                "Formats with channels, such as Harmony, are not supported"
            )

        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        # Some tokenizers do not mark their role tokens as special.
        reserved = {
            token.content
            for token in added.values()
            if len(token.content) > 1
            and (token.special or (token.content in trial and token.content not in (THINK, END_THINK)))
        }
        self._reserved = re.compile("|".join(map(re.escape, sorted(reserved))) or "(?!)")
        # SentencePiece puts a space before the start of a text, but not after a special token.
        self._anchor = next(
            (token.content for token in added.values() if token.content in reserved and not token.rstrip), ""
        )
        closing = self.render(turns, generation_prompt=False).partition(_ANSWER)[2]
        ends = [index for index in self.encode(closing)[:1] if index in added and added[index].content in reserved]
        self.stop_ids = frozenset({*stop_ids, *ends, tokenizer.eos_token_id} - {None})
        self.tool_format = learn_tool_format(self.render, [token.content for token in added.values()])

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        tools: Sequence[Mapping[str, object]] = (),
        generation_prompt: bool = True,
        **options: object,
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self._options | options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(400, f"The model's chat template refused the messages: {error}", param="messages") from None

    def check_options(self, options: Collection[str]) -> None:
        """A client may set the template's own variables, and none of the renderer's."""
        for name in options:
            ours = {"messages", "generation_prompt", "strftime_now", "self", "conversations"}
            ours |= {*inspect.signature(self._tokenizer.apply_chat_template).parameters}
            if name in ours or not name.isidentifier() or not re.search(rf"\b{name}\b", self._source):
                raise unsupported("chat_template_kwargs", f"The chat template has no option {name[:100]!r}")

    def escape(self, value: Any) -> Any:
        """Text, or JSON, such that a special token spelled out in it is encoded as ordinary text."""
        if isinstance(value, str):
            return self._reserved.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str, starts_prompt: bool = False) -> tuple[int, ...]:
        ids: list[int] = []
        for index, part in enumerate(text.split(_BREAK) if text else ()):
            anchor = "" if starts_prompt and index == 0 else self._anchor
            if self._backend and len(part) < _LONG_TEXT:
                encoded = self._backend.encode(anchor + part, add_special_tokens=False).ids
            else:
                encoded = self._tokenizer.encode(anchor + part, add_special_tokens=False, verbose=False)
            ids += encoded[bool(anchor) :]
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
