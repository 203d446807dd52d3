import json

import pytest

from tests.fixtures.proxy.templates import DIFFERS, OPENING, REFUSED, SAME, stand_in, sweep, try_template
from tests.launcher import installed
from tests.proxy.families import FIND, OWLS, TEMPLATES, family, spelled
from tests.proxy.scripted import Talk
from tim_plugin import TimError
from tim_plugin.proxy.chat.rehearsal import KEPT_OPENING, load_template

ASKED = [{"role": "user", "content": "owls?"}]
PAIRS = "<parameter=limit>\n3\n</parameter>\n"


def reply(talk, text, stop=None, messages=ASKED, tools=FIND):
    ids = talk.tokenizer.encode(text) + (talk.tokenizer.encode(stop) if stop else [*talk.session.template.ends[1]])
    return talk.ask(messages, ids, tools=tools)


def arguments(message):
    return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def result(message):
    return {"role": "tool", "content": "two", "tool_call_id": message["tool_calls"][0]["id"]}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_has_the_template_s_own_tokens(name):
    assert try_template(TEMPLATES[name]) == (True, SAME, "")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "query",
    [
        "owls",
        "3.10",
        "",
        "a </parameter> b </arg_value> c </tool_call> d",
        "a\n</parameter>\n</function>\n</tool_call> b </parameter>\n</invoke>\n</calls> c </arg_value></tool_call> d",
        f"as in\n{PAIRS}or <arg_key>limit</arg_key><arg_value>3</arg_value> so",
        "<parameter=unknown>\nx",
        "say \"a\", 'b') \\n {c: [d]}",
    ],
)
def test_arguments_come_back_whole_and_typed(name, query):
    talk, given = family(name), OWLS | {"query": query}
    message = reply(talk, spelled(talk, given))
    assert (arguments(message), message["content"]) == ([given], None)


def test_deepseek_s_own_word_on_a_type_counts_where_the_schema_has_none():
    talk, given = family("deepseek-3.2"), {"code": "7", "count": 7}
    assert arguments(reply(talk, spelled(talk, given))) == [given]


def test_an_argument_that_is_never_closed_swallows_no_other():
    talk = family("qwen3-coder")
    text = spelled(talk, OWLS, OWLS).replace("owls\n</parameter>", "owls", 1)
    assert reply(talk, text) == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "schema, value",
    [
        ({"$ref": "#/$defs/Version"}, "3.10"),
        ({"$ref": "#/$defs/Version"}, "3"),
        ({"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "null"}]}, "true"),
        ({"allOf": [{"$ref": "#/$defs/Version"}]}, "[1]"),
        ({"enum": ["1", "2"]}, "1"),
        ({"const": 1}, 1),
        ({"type": ["string", "number"]}, "3.10"),
        ({"oneOf": [{"type": "integer"}, {"type": "array"}]}, [1]),
    ],
)
def test_a_type_is_found_behind_references_and_unions(schema, value):
    defined = {
        "Version": {"type": "string"},
        "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Version"}]},
    }
    parameters = {"$ref": "#/$defs/Root", "$defs": defined | {"Root": {"properties": {"query": schema}}}}
    talk, tools = family("qwen3-coder"), [{"function": {"name": "find", "parameters": parameters}}]
    assert arguments(reply(talk, spelled(talk, {"query": value}), tools=tools)) == [{"query": value}]


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "kimi", "mistral", "python", "glm"])
def test_text_between_and_after_calls_is_kept_and_the_turn_goes_on(name):
    talk = family(name)
    call = spelled(talk, OWLS)
    message = reply(talk, f"First {call} then {call} and that is all.")
    assert (message["content"], arguments(message)) == ("First\nthen\nand that is all.", [OWLS] * 2)
    reply(talk, call, messages=[*ASKED, message, result(message)])
    assert len(talk.session.trajectories()) == 1


@pytest.mark.parametrize("name, written", [("kimi", "functions.find:0"), ("mistral", "a1b2c3d40")])
def test_a_result_goes_back_under_the_id_that_the_model_wrote(name, written):
    talk, messages, given = family(name), list(ASKED), []
    for _ in range(2):
        messages.append(reply(talk, spelled(talk, OWLS), messages=messages))
        given.append(messages[-1]["tool_calls"][0]["id"])
        messages[-1]["tool_calls"][0]["id"] = f"renamed{len(given)}"
        messages.append(result(messages[-1]))
    reply(talk, "Two.", messages=messages)
    assert talk.tokenizer.decode(talk.prompt).count(f"Return of {written}: two") == 2
    assert given[0] == written != given[1]  # the client gets no id twice


@pytest.mark.parametrize("stop", ["<|observation|>", "<|user|>"])
@pytest.mark.parametrize("role, marker", [("user", "<|user|>"), ("tool", "<|observation|>")])
def test_a_turn_that_ends_on_a_role_s_marker_is_followed_by_the_right_one_once(stop, role, marker):
    talk = family("glm")
    message = reply(talk, "Two.", stop)
    reply(talk, "Yes.", messages=[*ASKED, message, {"role": role, "content": "Sure?"}])
    assert talk.tokenizer.decode(talk.prompt).endswith(f"<|assistant|>Two.{marker}Sure?<|assistant|>")
    trajectories = talk.session.trajectories()
    assert (len(trajectories), sum(sum(each.mask) for each in trajectories)) == (1 + (stop != marker), 10)


def test_gpt_oss_may_name_its_tool_after_the_channel():
    talk = family("harmony")
    header = "<|start|>assistant<|channel|>commentary to=functions.find <|constrain|>json<|message|>"
    message = reply(talk, f"<|channel|>analysis<|message|>Hm.<|end|>{header}{json.dumps(OWLS)}")
    assert (message["reasoning_content"], message["content"], arguments(message)) == ("Hm.", None, [OWLS])
    answer = reply(talk, "<|channel|>final<|message|>Two.", "<|return|>", [*ASKED, message, result(message)])
    assert answer["content"] == "Two." and len(talk.session.trajectories()) == 1


def test_start_up_tells_of_each_way_in_which_prompts_would_differ():
    def loaded(old, new):
        assert old in TEMPLATES["hermes"]
        return load_template(*stand_in(TEMPLATES["hermes"].replace(old, new)))

    assert loaded("'<|im_start|>assistant\n'", "'<|im_start|>assistant\n<think></think>'")[1] == [KEPT_OPENING]
    assert "cannot be parsed" in loaded("{{ f | tojson }}", "{{ f | tojson | replace('3.10', '3.1') }}")[0].no_tools
    with pytest.raises(TimError, match="where the model would have seen"):
        loaded(
            "{% else %}{{ m.content }}", "{% else %}{{ m.content }}{{ m.content | length if m.role == 'assistant' }}"
        )


def test_a_template_that_asks_with_more_words_than_it_keeps_forks_and_is_followed():
    tokenizer, _ = stand_in(TEMPLATES["hermes"].replace("assistant\n' if", "assistant\nSay: ' if"))
    talk = Talk(tokenizer, load_template(tokenizer)[0])
    message = reply(talk, spelled(talk, OWLS))
    reply(talk, "Two.", messages=[*ASKED, message, result(message)])
    assert arguments(message) == [OWLS] and tokenizer.decode(talk.prompt).count("Say: ") == 1
    assert len(talk.session.trajectories()) == 2


@pytest.mark.slow
def test_the_templates_that_trl_collects():
    outcomes = sweep([installed("trl") / "trl" / "chat_templates"])
    assert {name: each.reason for name, each in outcomes.items() if each.result == DIFFERS} == {}
    results = [each.result for each in outcomes.values() if each.has_tools]
    assert len(results) > 60 and results.count(SAME) + results.count(OPENING) > 0.9 * len(results)
    assert all(each.reason for each in outcomes.values() if each.result == REFUSED)
