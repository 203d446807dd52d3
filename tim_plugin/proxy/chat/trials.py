"""Made-up conversations, whose rendering shows what a model trained on the template would write."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from tim_plugin.errors import TimError
from tim_plugin.proxy.chat.codec import Codec
from tim_plugin.proxy.chat.reasoning import Think
from tim_plugin.proxy.chat.tool_style import (
    ARGUMENTS,
    FIRST,
    NAME,
    SECOND,
    TOOL,
    Specimens,
    ToolStyle,
    Writer,
    derive_style,
)
from tim_plugin.proxy.errors import ApiError

QUESTION = "TrialQuestion"
ANSWER = "TrialAnswer"
RESULT = "TrialResult"
ASKED = {"role": "user", "content": QUESTION}
ANSWERED = {"role": "assistant", "content": ANSWER}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_CALL_TAG = re.compile(r"<\|?(?:tool|function)_?calls?(?:_start)?\|?>", re.I)

Messages = Sequence[Mapping[str, object]]


class Trials:
    """`stops` are the tokens that end a turn, as text. Those in `role_stops` do so by starting the next.

    `past_end` is the token that the template writes for the stop token once the conversation has gone on, if any.
    """

    def __init__(self, render: Callable[..., str], think: Think, codec: Codec, stop_ids: Collection[int]) -> None:
        self._render = render
        self._think = think
        self._codec = codec
        self.stops = {text for text, index in codec.added.items() if index in stop_ids}
        self.role_stops: set[str] = set()
        self.past_end = ""

    def text_frame(self) -> tuple[str, str]:
        """Returns what stands before an answer's text, and between that and the stop token."""
        lead = self._turn([ANSWERED, ASKED]).partition(ANSWER)[0]
        following = self._render([ASKED, ANSWERED, ASKED]).partition(ANSWER)[2].partition(QUESTION)[0]
        closing = self._render([ASKED, ANSWERED], (), False).partition(ANSWER)[2]
        last, past = (self._codec.marker.match(text.lstrip()) for text in (closing, following))
        if last and past and last[0] != past[0] and last[0] in self.stops:
            self.past_end = past[0]
            if past[0] not in self._think.close:
                self.stops.add(past[0])
        else:
            self._learn_stop(following, closing, last[0] if last and self._codec.reserved.match(last[0]) else None)
        return lead, self._before_stop(following) or ""

    def tool_style(self) -> ToolStyle:
        """Raises TimError with the reason why tools cannot be served."""
        try:
            prompt = self._render([ASKED], [TOOL])
            writer = self._writer(prompt)
            self._learn_call_stop(writer)
            one = self.spell(writer, [(NAME, ARGUMENTS)])
            two = ""
            with_text = ""
            with suppress(ApiError):
                two = self.spell(writer, [(NAME, ARGUMENTS)] * 2)
            with suppress(ApiError):
                with_text = self.spell(writer, [(NAME, ARGUMENTS)], ANSWER)
            odd = self.spell(writer, [(NAME, {"first_key": "<\\>"})])
        except ApiError as error:
            raise TimError(f"a conversation with tools cannot be rendered. {error}") from None
        if SECOND not in one:
            raise TimError("it leaves out a call's arguments, or puts a stop token before them")
        before, _, after = with_text.partition(ANSWER)
        around = (before, after) if FIRST in after else ("", "")
        try:
            style = derive_style(writer, Specimens(one, two, *around, odd), self._think)
        except (ValueError, re.error) as error:
            raise TimError(f"it writes a call in an unknown form ({error}): {one[:200]!r}") from None
        style = replace(style, lists_tools=NAME in prompt)
        try:
            self._turn(_exchange(writer.message("", [("x", NAME, ARGUMENTS)]), ["x"]), [TOOL])
        except ApiError:
            return replace(style, takes_any_id=False)
        return style

    def reasoning_field(self, style: ToolStyle | None) -> str | None:
        exchanges: list[Messages] = [[ANSWERED]]
        if style:
            exchanges.append(self._calling(style.writer, [(NAME, ARGUMENTS)]))
        for field, (message, *rest) in product(_REASONING_FIELDS, exchanges):
            with suppress(ApiError):
                if "TrialThought" in self._render([ASKED, {**message, field: "TrialThought"}, *rest], (), False):
                    return field
        return None

    def spell(self, writer: Writer, calls: Sequence[tuple[str, object]], content: str = "") -> str:
        """Returns what the model writes for these calls, after any reasoning and before its stop token."""
        text = self._turn(self._calling(writer, calls, content), [TOOL]).partition(RESULT)[0]
        if (spelled := self._before_stop(text)) is None:
            raise TimError("no stop token follows a call. List the one that does in the model's generation config")
        return spelled

    def stop_after(self, messages: Messages, tools: Messages = ()) -> str:
        """Returns the token that ends the first of `messages`, as text. Empty if the template has none."""
        for text in (self._turn(messages, tools), self._turn(messages[:1], tools)):
            if (spelled := self._before_stop(text)) is not None:
                return max((stop for stop in self.stops if text.startswith(stop, len(spelled))), key=len)
        return ""

    def call_stop(self, writer: Writer) -> str:
        return self.stop_after(self._calling(writer, [(NAME, ARGUMENTS)]), [TOOL])

    def _calling(self, writer: Writer, calls: Sequence[tuple[str, object]], content: str = "") -> Messages:
        listed = [(writer.trial_id(name, index), name, arguments) for index, (name, arguments) in enumerate(calls)]
        return _exchange(writer.message(content, listed), [identity for identity, *_ in listed])

    def space_before(self, writer: Writer | None) -> str:
        """Returns the whitespace that leads to an answer, or with a `writer` to a call."""
        if writer:
            text = self._opened(self._calling(writer, [(NAME, ARGUMENTS)]), [TOOL])
        else:
            text = self._opened([ANSWERED])
        opening = text.removesuffix(self._think.skip_opening(text))
        return opening[len(opening.rstrip()) :]

    def _turn(self, messages: Messages, tools: Messages = ()) -> str:
        """Returns the rendering of `messages` after a question, from where the answer to it starts."""
        return self._think.skip_opening(self._opened(messages, tools))

    def _opened(self, messages: Messages, tools: Messages = ()) -> str:
        prompt = self._think.split_opening(self._render([ASKED], tools).partition(QUESTION)[2])[0]
        text = self._render([ASKED, *messages], tools, len(messages) > 1).partition(QUESTION)[2]
        if not text.startswith(prompt):  # it asks for a turn with more words than it keeps, so each turn will fork
            past = self._render([ASKED, ANSWERED, ASKED], tools).partition(QUESTION)[2].partition(ANSWER)[0]
            prompt = self._think.split_opening(past)[0]
        return text.removeprefix(prompt)

    def _writer(self, prompt: str) -> Writer:
        failure = None
        ignores_calls = False
        for names_in_ids, text_arguments, no_content in product((False, True), (False, True), ("", None)):
            writer = Writer(text_arguments, no_content, names_in_ids)
            try:
                text = self._turn(self._calling(writer, [(NAME, ARGUMENTS)]), [TOOL]).partition(RESULT)[0]
            except ApiError as error:
                failure = failure or error
                continue
            if NAME in text.partition(FIRST)[0] and FIRST in text and "{'first_key'" not in text:
                return writer
            ignores_calls |= not names_in_ids and NAME not in text
        if NAME not in prompt:
            raise TimError("it neither lists tools nor writes calls")
        if failure and not ignores_calls:
            raise failure
        # Some templates only tell the model in words which tag to call with, and some leave that to its training.
        tag = _CALL_TAG.search(prompt) or _CALL_TAG.search(" ".join(self._codec.added))
        if not tag or not ignores_calls:
            raise TimError("it does not show how a call is written")
        closers = (tag[0].replace("<", "</"), tag[0].replace("start", "end"))
        known = [closer for closer in closers if closer != tag[0] and (closer in prompt or closer in self._codec.added)]
        return Writer(in_text=(tag[0], "".join(known[:1])))

    def _learn_call_stop(self, writer: Writer) -> None:
        exchange = self._calling(writer, [(NAME, ARGUMENTS)])
        following = self._turn(exchange, [TOOL]).partition(SECOND)[2].partition(RESULT)[0]
        closing = self._turn(exchange[:1], [TOOL]).partition(SECOND)[2]
        between = ""
        with suppress(ApiError):
            between = self._turn(self._calling(writer, [(NAME, ARGUMENTS)] * 2), [TOOL]).partition(RESULT)[0]
        last = "".join(self._codec.reserved.findall(closing)[-1:])
        ends_turn = last and closing.rstrip().endswith(last) and between.count(last) < 2
        self._learn_stop(following, closing, last if ends_turn else None)

    def _learn_stop(self, following: str, closing: str, likely: str | None) -> None:
        """Learns it from what follows a turn in a longer conversation, and what closes it as the last."""
        if self._before_stop(following) is None:
            if likely:
                self.stops.add(likely)
            elif role := self._codec.reserved.search(following, len(closing)):
                self.stops.add(role[0])
        if self._before_stop(closing) is None and (before := self._before_stop(following)) is not None:
            self.role_stops |= {stop for stop in self.stops if following.startswith(stop, len(before))}

    def _before_stop(self, text: str) -> str | None:
        positions = [at for stop in self.stops if (at := text.find(stop)) >= 0]
        return text[: min(positions)] if positions else None


def _exchange(message: Mapping[str, object], ids: Sequence[str]) -> Messages:
    return [message, *({"role": "tool", "content": RESULT, "tool_call_id": identity} for identity in ids)]
