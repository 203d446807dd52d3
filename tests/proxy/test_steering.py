"""Demands on a reply. Each token is either the model's own, with its true log-prob, or forced and not trained."""

import asyncio
import json

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from tests.proxy.families import FIND, OWLS, TEMPLATES, family, spelled
from tests.proxy.scripted import ABORT, Talk, fingerprints, log_prob, route, spell
from tests.proxy.styles import TOOLS, style
from tim_plugin import score
from tim_plugin.proxy.engines import BuiltinEngine
from tim_plugin.proxy.session import Session, SessionSettings
from tim_plugin.proxy.turns import records

ASKED = [{"role": "user", "content": "owls?"}]
PROPERTIES = {"kind": {"enum": ["barn", "snowy"]}, "exact": {"type": "boolean"}}
SMALL = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES], "additionalProperties": False}
TWO = [{"type": "function", "function": {"name": name, "parameters": SMALL}} for name in ("find", "find_more")]
QUICK = ("hermes", "qwen3-coder", "harmony")
AS_JSON = {"type": "json_schema", "json_schema": {"name": "owl", "schema": SMALL}}


def parts(talk):
    """The last trajectory's forced text and sampled text, once its log-probs and routes are checked."""
    record, trajectory = list(records(talk.session.turns, ""))[-1], talk.session.trajectories()[-1]
    marks = fingerprints(ids := trajectory.token_ids)
    sampled = [at for at, flag in enumerate(trajectory.mask) if flag]
    for at in sampled:
        version = trajectory.weight_versions[at]
        assert trajectory.rollout_log_probs[at] == log_prob(marks[at], version)
        assert trajectory.routes[at - 1].tolist() == route(marks[at - 1], version)
    assert trajectory.routes[: sampled[-1], 0, 0].tolist() == [mark % 64 for mark in marks[: sampled[-1]]]
    return [talk.tokenizer.decode([ids[at] for at in places]) for places in (record.get("forced", ()), sampled)]


def called(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


@pytest.mark.parametrize(
    "choice, forced",
    [
        ("required", '<tool_call>\n{"name": "fin'),
        ({"type": "function", "function": {"name": "find_more"}}, '<tool_call>\n{"name": "find_more'),
    ],
)
def test_the_start_of_a_demanded_call_is_forced_and_the_rest_sampled(choice, forced):
    talk, arguments = family("hermes"), {"exact": True, "kind": "barn"}
    text = f"<tool_call>\n{json.dumps({'name': 'find_more', 'arguments': arguments})}\n</tool_call>"
    talk.engine.say(talk.tokenizer, text)
    (answer,) = asyncio.run(talk.choices(ASKED, tools=TWO, tool_choice=choice))
    assert (called(answer["message"]), answer["finish_reason"]) == ([("find_more", arguments)], "tool_calls")
    assert parts(talk) == [forced, text.removeprefix(forced) + "</s>"]


def test_a_model_that_would_answer_keeps_its_reasoning_and_then_calls():
    model = style("chatml")
    talk, thought, call = Talk(model.tokenizer), "<think>\nhm\n</think>\n\n", model.call({"times": 2})
    talk.engine.say(model.tokenizer, f"{thought}No need.")
    talk.engine.say(model.tokenizer, thought + call)
    message = asyncio.run(talk.choices(ASKED, tools=TOOLS, tool_choice="required"))[0]["message"]
    assert (message["reasoning_content"], called(message)) == ("hm", [("repeat", {"times": 2})])
    forced, sampled = parts(talk)
    assert forced.startswith("<tool_call>") and sampled == f"{thought}{call.removeprefix(forced)}<|im_end|>"


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "harmony"])
def test_without_parallel_calls_a_reply_ends_with_its_first(name):
    talk = family(name)
    two = spelled(talk, OWLS, OWLS | {"limit": 4})
    message = talk.ask(ASKED, talk.tokenizer.encode(two + "</s>"), tools=FIND, parallel_tool_calls=False)
    forced, sampled = parts(talk)
    assert called(message) == [("find", OWLS)]
    assert sampled + forced == spelled(talk, OWLS) + talk.tokenizer.decode(talk.session.template.ends[1])


def test_json_that_the_model_gets_right_is_all_its_own():
    talk, text = family("hermes"), '{"exact": false,\n "kind": "snowy"}'
    assert talk.ask(ASKED, text, response_format=AS_JSON)["content"] == text
    assert parts(talk) == ["", text + "</s>"] and len(talk.engine.queries) == 1


def test_only_the_wrong_token_is_replaced_even_across_new_weights():
    talk = family("hermes")
    encode = talk.tokenizer.encode
    talk.engine.script += [encode('{"kind": "sx"}'), encode("x"), [*encode(', "ex'), ABORT, *encode("act...")]]
    talk.engine.script += [encode('": true} Done.')]
    message = asyncio.run(talk.choices(ASKED, response_format=AS_JSON))[0]["message"]
    assert message["content"] == '{"kind": "snowy", "exact": true}'
    assert parts(talk) == ['nowy"<|im_end|>', '{"kind": "s, "exact": true}']
    assert set(talk.session.trajectories()[0].weight_versions) == {None, 0, 1}


def test_a_stop_string_in_the_reasoning_does_not_keep_the_demanded_call_from_coming():
    talk = family("harmony")
    talk.engine.script.append(talk.tokenizer.encode("<|channel|>analysis<|message|>An Observation: here"))
    rest = f"<|channel|>commentary json<|message|>{json.dumps(OWLS)}<|call|>"
    talk.engine.script.append(talk.tokenizer.encode(rest))
    message = asyncio.run(talk.choices(ASKED, tools=FIND, tool_choice="required", stop="Observation:"))[0]["message"]
    assert called(message) == [("find", OWLS)]
    assert parts(talk)[0] == "<|end|><|start|>assistant to=functions.find"


def test_a_stop_token_that_a_schema_spells_out_is_forced_as_text():
    talk = family("hermes")
    talk.engine.script += [talk.tokenizer.encode("x<|im_end|>")] * 3
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "a<|im_end|>"}}}
    assert asyncio.run(talk.choices(ASKED, response_format=form))[0]["message"]["content"] == '"a<|im_end|>"'


def test_reasoning_is_closed_at_its_budget():
    talk = Talk(style("chatml").tokenizer)
    talk.engine.script += [spell(talk.tokenizer, "<think>on and on"), spell(talk.tokenizer, "42")]
    message = asyncio.run(talk.choices(ASKED, thinking_token_budget=3))[0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("on", "42")
    assert parts(talk) == ["</think>", "<think>on42<|im_end|>"]


def untrained(name):
    """A conversation with a real model that has learnt nothing, so that nearly each of its tokens is wrong."""
    talk, sizes = family(name), {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    moe = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = Qwen3MoeConfig(vocab_size=len(talk.tokenizer), initializer_range=0.3, **sizes, **moe)
    model, template = AutoModelForCausalLM.from_config(config), talk.session.template
    talk.session = Session(template, BuiltinEngine(model, template.decode, routing_replay=True), SessionSettings(4096))
    return talk, model


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name not in QUICK)) for name in TEMPLATES]
)
def test_any_model_meets_the_demand_and_a_trainer_finds_each_log_prob(name):
    (talk, model), options = untrained(name), {"seed": 0, "max_tokens": 200}
    (first,) = asyncio.run(talk.choices(ASKED, tools=TWO, tool_choice="required", **options))
    ((tool, arguments),) = called(first["message"])
    messages = [*ASKED, first["message"], {"role": "tool", "content": "two"}]
    (second,) = asyncio.run(talk.choices(messages, tools=TWO, response_format=AS_JSON, **options))
    assert tool in ("find", "find_more") and (first["finish_reason"], second["finish_reason"]) == ("tool_calls", "stop")
    jsonschema.validate([arguments, json.loads(second["message"]["content"])], {"items": SMALL})
    assert len(talk.session.turns[1].lineage()) == 2
    asyncio.run(talk.choices([*messages, second["message"], *ASKED], tools=TWO, seed=0, max_tokens=3))
    for trajectory in talk.session.trajectories():
        (scored,) = score(model, [trajectory])
        assert (scored - torch.tensor(trajectory.rollout_log_probs)).abs().max() < 1e-4


def test_the_likeliest_tokens_are_the_model_s():
    talk, model = untrained("hermes")
    (choice,) = asyncio.run(talk.choices(ASKED, logprobs=True, top_logprobs=3, max_tokens=4, seed=0))
    (trajectory,) = talk.session.trajectories()
    wanted = model(torch.tensor([trajectory.token_ids])).logits[0, -5:-1].log_softmax(-1).topk(3).values
    got = [[each["logprob"] for each in entry["top_logprobs"]] for entry in choice["logprobs"]["content"]]
    torch.testing.assert_close(torch.tensor(got), wanted)
