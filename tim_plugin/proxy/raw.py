"""Turns a plain prompt into token ids, reusing those of the earlier prompt and completion that it starts with."""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import chain

from tim_plugin.proxy.chat.codec import shared_items
from tim_plugin.proxy.chat.prompt import Prompt
from tim_plugin.proxy.chat.reply import cut
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import ApiError, context_full
from tim_plugin.proxy.turns import Turn


def raw_prompt(template: Template, given: str | Sequence[int], turns: Sequence[Turn], limit: int) -> Prompt:
    """`turns` are the session's earlier ones of this kind."""
    if isinstance(given, str):
        return _from_text(template, given, turns, limit)
    return _from_ids(template, given, turns)


def _from_ids(template: Template, given: Sequence[int], turns: Sequence[Turn]) -> Prompt:
    prompt = Prompt("0:", [])
    ids = tuple(given)
    if ids and max(ids) >= template.codec.size:
        raise ApiError(400, f"The prompt holds id {max(ids)}; the tokenizer has {template.codec.size}.", param="prompt")
    for turn in reversed(turns):
        if ids[turn.start : turn.length] == turn.reply.ids and ids[: turn.length] == tuple(chain(*turn.pieces)):
            prompt = Prompt("0:", [], list(turn.pieces), [turn.reply], length=turn.length)
            break
    prompt.append(ids[prompt.length :])
    return prompt


def _from_text(template: Template, text: str, turns: Sequence[Turn], limit: int) -> Prompt:
    prompt = Prompt(_digest(text), [])
    used = 0
    if found := _continued(text, turns):
        turn, start, shared = found
        reply = turn.reply
        used = start + shared
        for piece in turn.pieces[:-1]:
            prompt.append(piece)
        ids = cut(template, reply, 0, shared)
        # The client never got the stop token, so it stays only where the client has written it out.
        if ids and ids[-1] in template.stop_ids:
            stop = template.decode(ids[-1:])
            if text.startswith(stop, used):
                ids, used = (ids, used + len(stop))
            else:
                ids, used = (ids[:-1], used)
        prompt.append(ids)
        prompt.replies = [ancestor.reply for ancestor in turn.lineage()]
    if template.codec.exceeds(text[used:], limit - prompt.length):
        raise context_full(limit, "more")
    prompt.append(template.encode(text[used:]) if found else template.codec.encode_alone(text))
    return prompt


def _continued(text: str, turns: Sequence[Turn]) -> tuple[Turn, int, int] | None:
    """Returns the turn that `text` follows furthest, the length of its prompt, and how much of its completion
    follows.
    """
    options = []
    for turn in reversed(turns):
        start = int(turn.source.digest.partition(":")[0])
        if shared := shared_items(turn.reply.text, text[start : start + len(turn.reply.text)]):
            options.append((turn, start, shared))
    options.sort(key=lambda option: -option[1] - option[2])
    return next((option for option in options if option[0].source.digest == _digest(text[: option[1]])), None)


def _digest(text: str) -> str:
    return f"{len(text)}:{blake2b(text.encode(), digest_size=12).hexdigest()}"
