"""Sampled tokens read as an assistant message, and parts of that message traced back to tokens."""

import functools
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from tim_plugin.proxy.chat.reasoning import END_THINK, THINK, split_reasoning
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tools import Tools


class Reply:
    """`opening` is how the prompt ended: its last run of whitespace and think tags.

    `text` has every token but a final stop id. `content` and `reasoning` end before a stop string.
    """

    def __init__(self, template: Template, ids: Sequence[int], opening: str, stops: Sequence[str], tools: Tools):
        self._template, self.ids, self.opening = template, tuple(ids), opening
        self._stop = self.ids[-1:] if ids[-1] in template.stop_ids else ()
        self._body = self.ids[: len(ids) - len(self._stop)]
        self.text = template.decode(self._body)
        shown = self.text[: min((at for stop in stops if (at := self.text.find(stop)) >= 0), default=None)]

        self.reasoning: str | None = None
        self._answer_start = 0
        if template.reasons and (opening.rstrip().endswith(THINK) or shown.lstrip().startswith(THINK)):
            self.reasoning, answer = split_reasoning(shown)
            self._answer_start = len(shown) - len(answer) if END_THINK in shown else len(self.text)
        answer = shown[self._answer_start :]
        start, self.calls = tools.read(answer)
        self.calls_start = self._answer_start + start
        self.content = answer[:start].strip() if self.calls else answer
        # Nine letters and digits, as some templates demand.
        self.call_ids = [secrets.token_hex(5)[:9] for _ in self.calls]

    @functools.cached_property
    def answer_ids(self) -> tuple[int, ...]:
        """The tokens after the reasoning."""
        return self.cut(self._answer_start, len(self.text))

    def cut(self, start: int, end: int) -> tuple[int, ...]:
        """The sampled tokens that spell `text[start:end]`. Only what is left of a token at an edge is encoded."""

        @functools.cache
        def head(count: int) -> str:
            return self._template.decode(self._body[:count])

        def is_boundary(count: int) -> bool:
            text = head(count)
            whole = count == len(self._body) or (not text.endswith("\ufffd") and self.text.startswith(text))
            return whole and start <= len(text) <= end

        def length(count: int) -> int:
            return len(head(count))

        counts = range(len(self._body) + 1)
        inside = counts[bisect_left(counts, start, key=length) : bisect_right(counts, end, key=length)]
        first, last = next(filter(is_boundary, inside), None), next(filter(is_boundary, reversed(inside)), None)
        encode, stop = self._template.encode, self._stop if end == len(self.text) else ()
        if first is None or last is None:
            return encode(self._template.escape(self.text[start:end])) + stop
        left, right = self.text[start : length(first)], self.text[length(last) : end]
        return encode(left) + self._body[first:last] + encode(right) + stop
