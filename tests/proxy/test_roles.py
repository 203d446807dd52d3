"""A role that a template lacks, or lacks in that place, reaches the model in one that it has."""

import functools

import pytest

from tests.fixtures.proxy.templates import TOOLS, stand_in
from tests.launcher import installed
from tests.proxy.families import FIND, OWLS, TEMPLATES, spelled
from tests.proxy.scripted import Talk
from tim_plugin.proxy.chat.rehearsal import load_template

_LOOP = "{% for m in messages %}"
_REFUSE = "{{ raise_exception('Not there') if %s }}"
_LATE = "m.role == 'system' and not loop.first"
_TWICE = "m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')"
_NO_USER = _REFUSE % "'user' not in messages | map(attribute='role')"
# What takes the place of the loop over the messages.
KINDS = {
    "takes all": _LOOP,
    "refuses a later one": _NO_USER + _LOOP + _REFUSE % _LATE,
    "drops a later one": "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}",
    "moves them to the top": (
        "{{ messages | selectattr('role', '==', 'system') | join('\n', 'content') }}"
        "{% for m in messages if m.role != 'system' %}"
    ),
    "has none, and alternates": _LOOP + _REFUSE % f"m.role == 'system' or ({_TWICE})",
}


def said(role, number):
    return {"role": role, "content": f"Text{number}"}


@functools.cache
def loaded(kind):
    tokenizer, stop_ids = stand_in(TEMPLATES["hermes"].replace(_LOOP, KINDS[kind]))
    return tokenizer, load_template(tokenizer, stop_ids)[0]


def converse(talk):
    """With system messages wherever an agent may put one. Returns the last prompt."""
    template = talk.session.template
    tools = TOOLS if template.tool_style and template.tool_style.lists_tools else []
    messages = [said("system", 0), said("developer", 1), said("user", 2), said("user", 3), said("system", 4)]

    def reply(text, end):
        messages.append(talk.ask(messages, [*talk.tokenizer.encode(text), *end], tools=tools))

    if tools:
        reply(spelled(talk, OWLS), template.ends[1])
        call_id = "".join(call["id"] for call in messages[-1].get("tool_calls", ()))
        messages += [said("tool", 5) | {"tool_call_id": call_id or "call00000"}, said("system", 6), said("user", 7)]
    else:
        reply(template.lead + "Looking." + template.trail, template.ends[0])
        messages += [said("tool", 5), said("system", 6), said("user", 7)]
    for further in ([said("system", 8), said("user", 9)], []):
        reply(f"{template.lead}Answer{len(messages)}{template.trail}", template.ends[0])
        messages += further
    return talk.tokenizer.decode(talk.prompt)


def shown(prompt):
    return sorted(
        (number for number in range(10) if prompt.count(f"Text{number}") == 1), key=lambda n: prompt.index(f"Text{n}")
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_sees_every_message_in_order_in_one_trajectory(kind):
    talk = Talk(*loaded(kind))
    prompt = converse(talk)
    assert shown(prompt) == list(range(10))
    assert len(talk.session.trajectories()) == 1
    assert ("system\nText8" in prompt) == (kind == "takes all")


def test_a_system_message_between_a_call_and_its_result_joins_the_result():
    call = {"role": "assistant", "content": ""}
    messages = [said("user", 0), call, said("system", 1), said("tool", 2) | {"tool_call_id": "a"}, said("system", 3)]
    translated = loaded("refuses a later one")[1].translate_roles(messages, has_tools=True)
    assert translated == [
        said("user", 0),
        call,
        {"role": "tool", "content": "Text1\n\nText2\n\nText3", "tool_call_id": "a"},
    ]


def test_with_no_message_of_the_user_s_the_system_message_is_the_question():
    talk = Talk(*loaded("refuses a later one"))
    talk.ask([said("system", 0)], "Yes.")
    assert talk.tokenizer.decode(talk.prompt).startswith("<|im_start|>user\nText0")


def test_a_result_reaches_a_model_whose_template_has_no_tools():
    source = _LOOP + _REFUSE % "m.role == 'tool'" + "<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{% endfor %}"
    tokenizer, stop_ids = stand_in(source + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}")
    assert "user\nText5" in converse(Talk(tokenizer, load_template(tokenizer, stop_ids)[0]))


def test_a_level_of_effort_that_the_template_refuses_is_left_out():
    check = _REFUSE % "reasoning_effort is defined and reasoning_effort != 'high'"
    tokenizer, stop_ids = stand_in(check + "{{ reasoning_effort }}" + TEMPLATES["hermes"])
    talk = Talk(tokenizer, load_template(tokenizer, stop_ids)[0])
    for level, start in (("high", "high<|im_start|>"), ("low", "<|im_start|>")):
        talk.ask([said("user", 0)], "Yes.", reasoning_effort=level)
        assert tokenizer.decode(talk.prompt).startswith(start)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_think", "gptoss", "mistral_nemo", "gemma3", "deepseekv3", "glm4moe"])
def test_published_templates(family):
    tokenizer, stop_ids = stand_in((installed("trl") / "trl" / "chat_templates" / f"{family}.jinja").read_text())
    prompt = converse(Talk(tokenizer, load_template(tokenizer, stop_ids)[0], context_length=1 << 16))
    assert sorted(shown(prompt)) == list(range(10))


@pytest.mark.slow
def test_under_qwen3_5_a_system_message_after_a_result_costs_no_reasoning():
    tokenizer, stop_ids = stand_in((installed("trl") / "trl" / "chat_templates" / "qwen3_5_think.jinja").read_text())
    talk = Talk(tokenizer, load_template(tokenizer, stop_ids)[0])
    tokenizer.eos_token = "<|im_end|>"
    call = talk.ask([said("user", 0)], f"hm\n</think>\n\n{spelled(talk, OWLS)}", tools=FIND)
    result = said("tool", 1) | {"tool_call_id": call["tool_calls"][0]["id"]}
    talk.ask([said("user", 0), call, result, said("system", 2)], "hm\n</think>\n\nTwo.", tools=FIND)
    assert shown(tokenizer.decode(talk.prompt)) == [0, 1, 2]
    assert len(talk.session.trajectories()) == 1
