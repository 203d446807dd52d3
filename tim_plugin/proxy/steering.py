"""Makes a reply meet a request's demand, on any engine and with no false log-prob.

The engine never samples under a mask. The proxy keeps what it sampled for as long as that can still meet the demand,
puts in a token of its own where it cannot, and has the engine go on from there. So each token is either the model's
own, with the log-prob that a trainer will find, or forced, with mask 0.
"""

import asyncio
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pydantic_core import from_json

from tim_plugin.proxy.chat.codec import common_start, shared_items
from tim_plugin.proxy.chat.reply import Reply, read_reply, whole_tokens
from tim_plugin.proxy.chat.schemas import fits
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tool_format import Section
from tim_plugin.proxy.chat.tool_style import ARGUMENTS
from tim_plugin.proxy.chat.tools import Tools
from tim_plugin.proxy.chat_request import OutputConstraint
from tim_plugin.proxy.errors import unsupported
from tim_plugin.proxy.limits import MAX_TOP
from tim_plugin.proxy.sampling import Draw, Sample

if TYPE_CHECKING:
    from tim_plugin.proxy.grammar import Matcher

# After a wrong token the engine samples this many, and then twice as many each time, so that little is thrown away.
_WINDOW = 8


class Steering:
    """`opening` is how the prompt ended."""

    def __init__(
        self, draw: Draw, template: Template, constraint: OutputConstraint, tools: Tools, opening: str
    ) -> None:
        self._draw = draw
        self._template = template
        self._constraint = constraint
        self._tools = tools
        self._opening = opening
        self._given = 0  # how many characters are settled, so that a stop string in them counts no longer

    async def run(self) -> tuple[Reply, Sample]:
        draw = self._draw
        constraint = self._constraint
        template = self._template
        if constraint.schema is not None:
            await self._matcher("")  # so that a schema is refused whatever the model happens to say
        if constraint.prefill:
            close = template.think.close * template.think.is_open(self._opening)
            draw.force(
                template.encode(close + self._space(close) + template.lead + template.escape(constraint.prefill))
            )
            self._given = len(template.decode(draw.sample.ids))
        elif constraint.callable and not template.reasons:
            self._start_call()
        elif constraint.budget is not None and template.reasons:
            await draw.more(constraint.budget)
            if draw.sample.finish == "length":
                self._end_reasoning(self._read()[0])
        if draw.sample.finish == "length":
            await draw.more()
        reply, sections = self._read()
        if not self._is_met(reply) and (draw.room or not self._is_reasoning(reply)):
            await self._repair(reply)
            reply, sections = self._read()
        if constraint.single and len(reply.calls) > 1:
            self._keep_text(reply, reply.answer_start + sections[0].first_end, sections[0].closing)
            draw.force(template.ends[1])
            reply, _ = self._read()
        return reply, draw.sample

    def _read(self) -> tuple[Reply, list[Section]]:
        draw = self._draw
        return read_reply(self._template, draw.sample.ids, self._opening, draw.query.stop, self._tools, self._given)

    def _is_met(self, reply: Reply) -> bool:
        constraint = self._constraint
        if constraint.callable:
            return bool(reply.calls) and all(c.name in constraint.callable and self._tools.fit(c) for c in reply.calls)
        if constraint.schema is None or reply.calls:
            return True
        try:
            return fits(from_json(reply.content, allow_inf_nan=False), constraint.schema, constraint.schema_param)
        except ValueError:
            return False

    def _is_reasoning(self, reply: Reply) -> bool:
        return reply.reasoning is not None and self._template.think.close not in reply.text

    def _end_reasoning(self, reply: Reply) -> None:
        if self._is_reasoning(reply):
            self._keep_text(reply, len(reply.text), self._template.think.close)

    def _keep_text(self, reply: Reply, end: int, then: str = "") -> None:
        """Leaves the sample spelling `reply.text[:end]` and `then`."""
        count = whole_tokens(self._template, reply, 0, end)[1] or 0
        self._draw.cut(count)
        rest = reply.text[len(self._template.decode(reply.ids[:count])) : end]
        self._draw.force(self._template.encode(rest + then))
        self._given = end + len(then)

    def _call_start(self) -> str:
        """Returns how a call of any allowed tool starts, up to the id or the arguments, which the model writes
        itself.
        """
        template = self._template
        names = sorted(self._constraint.callable)
        assert template.tool_style
        writer = template.tool_style.writer
        first, last, other = (template.trials.spell(writer, [(name, ARGUMENTS)]) for name in (names[0], names[-1], "?"))
        start = common_start(first, last).partition(writer.trial_id(""))[0]
        return start[: shared_items(first, other) + len(names[0]) + 1]

    def _start_call(self) -> None:
        template = self._template
        ids = template.encode(self._space(template.decode(self._draw.sample.ids)) + self._call_start())
        # The last token might have been longer, had the text gone on.
        self._draw.force(ids if ids and ids[-1] in template.codec.added.values() else ids[:-1])

    def _space(self, text: str) -> str:
        """Returns what the template puts between `text` and the demanded answer, unless the model has put something
        there.
        """
        style = self._template.tool_style if self._constraint.callable else None
        if (self._opening + text)[-1:].isspace() or not (style or self._template.lead):
            return ""
        return self._template.trials.space_before(style.writer if style else None)

    async def _repair(self, reply: Reply) -> None:
        draw = self._draw
        template = self._template
        if self._is_reasoning(reply):  # it stopped in the middle
            self._end_reasoning(reply)
            reply, _ = self._read()
        answer = reply.text[reply.answer_start :]
        if self._constraint.callable and template.reasons and not answer.startswith(self._call_start()):
            self._keep_text(reply, reply.answer_start)
            self._start_call()
            await draw.more()
            if self._is_met(reply := self._read()[0]):
                return
            answer = reply.text[reply.answer_start :]
        start = reply.answer_start + len(answer) - len(answer.lstrip())
        at = whole_tokens(template, reply, 0, start)[1] or 0
        before = reply.text[len(template.decode(reply.ids[:at])) : start] + self._space(reply.text[:start])
        await self._follow(await self._matcher(before), at)

    async def _matcher(self, before: str) -> "Matcher":
        constraint = self._constraint
        template = self._template
        param = "tool_choice" if constraint.callable else constraint.schema_param
        if not find_spec("llguidance"):
            raise unsupported(param, "It needs llguidance. In a clone of tim-plugin, run `pip install '.[proxy]'`")

        def build() -> "Matcher":
            from tim_plugin.proxy import grammar

            if constraint.callable:
                schemas = {name: self._tools.schemas[name] for name in constraint.callable}
                return grammar.Matcher(template, grammar.call_grammar(template, schemas, before), param)
            text = grammar.json_grammar(constraint.schema or {}, before + template.lead, template.trail)
            return grammar.Matcher(template, text, param)

        return await asyncio.to_thread(build)

    async def _follow(self, matcher: "Matcher", at: int) -> None:
        """Checks the tokens from `at` on, and samples to the grammar's end."""
        draw = self._draw
        sample = self._draw.sample
        window = _WINDOW
        has_top = False
        while True:
            while at < len(sample.ids) and matcher.take(sample.ids[at]):
                at += 1
            if at == len(sample.ids):
                if sample.finish == "stop" or not draw.room:
                    return
                await draw.more(window, MAX_TOP)
                window = 2 * window
                has_top = True
            elif sample.ids[at] in draw.query.stop_ids and matcher.is_complete:
                return
            else:
                likeliest = [token for _, token in sample.top[at]]
                draw.cut(at)
                window = _WINDOW
                if has_top or matcher.is_complete:  # or else it is sampled once more, to learn the likeliest tokens
                    draw.force(matcher.choose(likeliest) or self._template.ends[bool(self._constraint.callable)])
