"""Which roles a chat template takes and where, and a conversation rewritten to use no others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tim_plugin.proxy.chat.tool_style import ARGUMENTS, NAME, TOOL, Writer
from tim_plugin.proxy.chat.trials import ANSWERED, ASKED, RESULT, Messages
from tim_plugin.proxy.errors import ApiError

_Message = Mapping[str, object]
_FIRST = {"role": "system", "content": "TrialInstruction"}
_LATER = {"role": "system", "content": "TrialReminder"}
_AGAIN = {"role": "user", "content": "TrialFollowUp"}


@dataclass(frozen=True)
class Roles:
    """What the template shows in its place. It may refuse the rest, leave it out, or move it to the top."""

    first_system: bool
    several_systems: bool
    later_system: bool
    tool: bool
    user_after_user: bool
    user_after_tool: bool
    no_user: bool

    def translate(self, messages: Messages) -> list[_Message]:
        """A longer conversation starts with the translation of a shorter one, so a reply's context stays as it was."""
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        rest = messages[len(leading) :]
        if len(leading) > 1 and not self.several_systems:
            leading = [_joined(leading[0], leading)]
        lacks_user = not self.no_user and all(message["role"] != "user" for message in rest)
        is_held = bool(leading) and (lacks_user or not self.first_system)  # the last waits for a message to join
        translated = [_joined(ASKED, leading)] if is_held else leading
        for message in rest:
            if message["role"] == "tool" and not self.tool:
                message = _joined(ASKED, [message])
            role = message["role"]
            previous = translated[-1]["role"] if translated else None
            is_foreign = role == "system" and not self.later_system
            if is_foreign and previous not in ("user", "tool"):
                translated.append(_joined(ASKED, [message]))
                is_held = True
            # As a turn of the user's after a result, it would make many templates drop the reasoning so far.
            elif is_foreign or (role == "user" and not is_held and not self._takes_user_after(previous)):
                translated[-1] = _joined(translated[-1], [translated[-1], message])
            elif is_held and role in ("user", "tool"):
                translated[-1] = _joined(message, [translated[-1], message])
                is_held = False
            else:
                translated.append(message)
                is_held = False
        return translated

    def _takes_user_after(self, role: object) -> bool:
        if role == "user":
            return self.user_after_user
        return role != "tool" or self.user_after_tool


def find_roles(render: Callable[..., str], writer: Writer | None, has_tools: bool) -> Roles:
    """Finds them from trial conversations. `writer` is the template's for calls, if it has any."""

    def shows(*messages: _Message) -> bool:
        try:
            text = render(messages, [TOOL] if has_tools else ())
        except ApiError:
            return False
        for message in messages:
            if message is not call:
                _, found, text = text.partition(str(message["content"]))
                if not found:
                    return False
        return True

    identity = writer.trial_id(NAME) if writer else "trial"
    if writer:
        call = writer.message("", [(identity, NAME, ARGUMENTS)])
    else:
        call = dict(ANSWERED)
    exchange = (ASKED, call, {"role": "tool", "content": RESULT, "tool_call_id": identity})
    tool = shows(*exchange)
    later: list[Messages] = [(_FIRST, ASKED, ANSWERED, _LATER, _AGAIN), (ASKED, _LATER)]
    if tool:
        later.append((*exchange, _LATER))
    return Roles(
        first_system=shows(_FIRST, ASKED),
        several_systems=shows(_FIRST, _LATER, ASKED),
        later_system=all(shows(*messages) for messages in later),
        tool=tool,
        user_after_user=shows(ASKED, _AGAIN),
        user_after_tool=shows(*exchange, _AGAIN),
        no_user=shows(_FIRST),
    )


def _joined(like: _Message, messages: Sequence[_Message]) -> _Message:
    """Returns the texts of `messages` in one, with the role and the labels of `like`."""
    return {**like, "content": "\n\n".join(str(message["content"]) for message in messages if message["content"])}
