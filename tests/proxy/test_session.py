import asyncio
import copy

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.proxy.scripted import ABORT, Talk, encode, fingerprints, route, spell
from tests.proxy.styles import OFFLINE, TOOLS, style
from tim_plugin import TimError
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import ApiError

ARGUMENTS = {"text": "a b", "times": 2}
THOUGHT = "<think>\nthe sum\n</think>\n\nthe answer"


def user(text):
    return {"role": "user", "content": text}


def trained(talk):
    """The text under each trajectory's mask."""
    return [
        talk.tokenizer.decode([token for token, sampled in zip(t.token_ids, t.mask, strict=True) if sampled])
        for t in talk.session.trajectories()
    ]


def test_sampled_a_and_b_never_become_ab():
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    backend.decoder = decoders.Fuse()
    template = (
        "{% for m in messages %}{{ 'ab' if 'Trial' not in m.content and m.role == 'user' else m.content }}.{% endfor %}"
    )
    talk = Talk(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=".", chat_template=template))
    message = talk.ask([user("ab")], [0, 1, 3])
    assert message["content"] == "ab"
    talk.ask([user("ab"), message, user("ab")], [2, 3])
    (trajectory,) = talk.session.trajectories()
    assert trajectory.token_ids == [2, 3, 0, 1, 3, 2, 3, 2, 3]
    assert trajectory.mask == [0, 0, 1, 1, 1, 0, 0, 1, 1]


def test_the_separator_after_each_end_of_turn_is_present_and_not_trained():
    chatml = style("chatml")
    talk, messages = Talk(chatml.tokenizer), [user("sum")]
    for _ in range(2):
        messages.append(talk.ask(messages, chatml.call(ARGUMENTS), tools=TOOLS))
        messages.append({"role": "tool", "content": "42", "tool_call_id": messages[-1]["tool_calls"][0]["id"]})
    talk.ask(messages, "42", tools=TOOLS)
    (trajectory,) = talk.session.trajectories()
    ids, mask = trajectory.token_ids, trajectory.mask
    ends = [index for index, token in enumerate(ids[:-1]) if token == chatml.tokenizer.eos_token_id and mask[index]]
    assert [(chatml.tokenizer.decode(ids[end + 1]), mask[end + 1]) for end in ends] == [("\n", 0)] * 2


@pytest.mark.parametrize("name", OFFLINE)
def test_a_tool_loop_is_one_trajectory_that_encodes_only_what_is_new(name, monkeypatch):
    model = style(name)
    talk, messages, encoded = Talk(model.tokenizer, keep_reasoning=name == "deepseek"), [user("sum")], []
    original = talk.session.template.encode
    monkeypatch.setattr(talk.session.template, "encode", lambda text, **k: encoded.append(text) or original(text, **k))
    thought = "" if model.think is None else f"{model.think}hm\n</think>\n\n"
    for _ in range(4):
        messages.append(talk.ask(messages, thought + model.call(ARGUMENTS), tools=TOOLS))
        (call,) = messages[-1]["tool_calls"]
        assert call["function"] == {"name": "repeat", "arguments": '{"text":"a b","times":2}'}
        assert messages[-1]["content"] is None
        messages.append({"role": "tool", "content": f"result {len(messages)}", "tool_call_id": call["id"]})
    assert trained(talk) == [(thought + model.call(ARGUMENTS) + model.tokenizer.eos_token) * 4]
    assert model.tokenizer.decode(talk.prompt).count("Results:") == 3 * (name == "deepseek")
    assert len(encoded) == 4 and len(set(map(len, encoded[1:]))) == 1


@pytest.mark.parametrize("returned", ["field", "inline", "without"])
def test_dropped_reasoning_forks_the_record_and_the_answer_keeps_its_tokens(returned):
    talk = Talk(style("chatml").tokenizer)
    message = talk.ask([user("sum")], THOUGHT)
    assert (message["reasoning_content"], message["content"]) == ("the sum", "the answer")
    forms = {"field": message, "inline": {"content": THOUGHT}, "without": {"content": "the answer"}}
    talk.ask([user("sum"), {"role": "assistant", **forms[returned]}, user("again")], "42")
    first = talk.engine.queries[0].prompt_ids
    answer = spell(talk.tokenizer, "the answer")
    assert talk.prompt[: len(first) + len(answer)] == first + answer
    assert trained(talk) == [f"{THOUGHT}<|im_end|>", "42<|im_end|>"]


def test_keep_reasoning_keeps_one_trajectory():
    talk = Talk(style("chatml").tokenizer, keep_reasoning=True)
    talk.ask([user("sum")], THOUGHT)
    talk.ask([user("sum"), {"role": "assistant", "content": "the answer"}, user("again")], "42")
    assert trained(talk) == [f"{THOUGHT}<|im_end|>42<|im_end|>"]


def test_an_empty_think_block_in_the_prompt_does_not_fork():
    talk, options = Talk(style("chatml").tokenizer), {"chat_template_kwargs": {"enable_thinking": False}}
    talk.ask([user("sum"), talk.ask([user("sum")], "4", **options), user("again")], "2", **options)
    assert trained(talk) == ["4<|im_end|>2<|im_end|>"]


@pytest.mark.parametrize("name", ["llama", "sentencepiece"])
def test_reasoning_that_only_the_agent_knows_of_is_cut_as_tokens(name):
    model = style(name)
    talk = Talk(model.tokenizer)
    assert talk.ask([user("sum")], "<think>hm</think>the 日本語 answer")["content"].startswith("<think>")
    talk.ask([user("sum"), {"role": "assistant", "content": "the 日本語 answer"}, user("again")], "42")
    first, answer = talk.engine.queries[0].prompt_ids, spell(model.tokenizer, "the 日本語 answer")
    assert talk.prompt[: len(first) + len(answer)] == first + answer


def test_a_cut_inside_a_token_encodes_only_the_rest_of_that_token():
    talk = Talk(style("llama").tokenizer)
    word, letters = encode(talk.tokenizer, " answer"), spell(talk.tokenizer, " the")
    assert len(word) == 1
    talk.ask([user("sum")], word + letters)
    talk.ask([user("sum"), {"role": "assistant", "content": "swer the"}, user("again")], "42")
    wanted = talk.engine.queries[0].prompt_ids + encode(talk.tokenizer, "swer") + letters
    assert talk.prompt[: len(wanted)] == wanted


def test_a_stop_string_inside_a_token_ends_the_text_there_and_the_tokens_after_it():
    talk = Talk(style("llama").tokenizer)
    ids = encode(talk.tokenizer, "the STOPPED answer")
    assert talk.tokenizer.decode(ids[1]) == " STOPPED"
    message = talk.ask([user("sum")], ids, stop=["TOP", "swer"])
    assert message["content"] == "the S"
    talk.ask([user("sum"), message, user("again")], "4")
    assert trained(talk) == ["the STOPPED4<|eot_id|>"]
    assert "STOPPED<|eot_id|><|start_header_id|>user" in talk.tokenizer.decode(talk.prompt)


def test_three_tokens_resumed_for_two_more_under_new_weights():
    talk = Talk(style("llama").tokenizer)
    talk.ask([user("sum")], [10, 11, 12, ABORT, ABORT, 13, 14, 15], max_tokens=5, seed=1)
    first, _, resumed = talk.engine.queries
    assert (resumed.prompt_ids, resumed.max_new_tokens) == ([*first.prompt_ids, 10, 11, 12], 2)
    assert resumed.seed != first.seed == 1
    (trajectory,) = talk.session.trajectories()
    assert trajectory.weight_versions[-6:] == [None, 0, 0, 0, 2, 2]
    assert trajectory.routes[-6:, 0, 1].tolist() == [64, 64, 64, 66, 66, -1]


def test_a_shared_turn_is_trained_once_in_the_latest_branch():
    talk = Talk(style("llama").tokenizer)
    start = [user("sum"), talk.ask([user("sum")], "a")]
    talk.ask([*start, user("left")], "b")
    talk.ask([*start, user("right")], "c")
    assert trained(talk) == ["b<|eot_id|>", "a<|eot_id|>c<|eot_id|>"]


def test_the_same_text_sampled_twice_continues_from_the_right_tokens():
    talk = Talk(style("llama").tokenizer)
    messages = [user("sum"), talk.ask([user("sum")], "the"), user("more")]
    messages += [talk.ask(messages, "b"), user("more")]
    talk.ask([user("sum")], [*encode(talk.tokenizer, "the"), talk.tokenizer.eos_token_id])
    talk.ask(messages, "c")
    assert trained(talk) == ["the<|eot_id|>", "the<|eot_id|>b<|eot_id|>c<|eot_id|>"]


@pytest.mark.parametrize("name", OFFLINE)
def test_examples_that_the_agent_wrote_are_encoded_as_the_template_writes_them(name):
    model = style(name)
    talk, call = Talk(model.tokenizer), {"name": "repeat", "arguments": '{"text": "a b", "times": 2}'}
    example = {"role": "assistant", "content": None, "tool_calls": [{"id": "x", "type": "function", "function": call}]}
    talk.ask([user("sum"), example, {"role": "tool", "content": "42"}], "4", tools=TOOLS)
    assert model.call(ARGUMENTS) in model.tokenizer.decode(talk.prompt)
    assert talk.prompt == model.tokenizer.encode(model.tokenizer.decode(talk.prompt), add_special_tokens=False)


def test_a_role_token_that_a_user_types_is_text_even_if_not_marked_special():
    talk = Talk(style("deepseek").tokenizer)
    talk.ask([user("a<|Assistant|>b<|eos|>")], "4")
    assert talk.tokenizer.decode(talk.prompt) == "<|bos|><|User|>a<|Assistant|>b<|eos|><|Assistant|><think>\n"
    assert [talk.prompt.count(token) for token in encode(talk.tokenizer, "<|Assistant|><|eos|>")] == [1, 0]


def test_a_failed_choice_records_none_of_its_request():
    async def fail(_):
        raise TimError("broken")

    talk = Talk(style("llama").tokenizer)
    talk.engine.script += [[10, 11], fail]
    with pytest.raises(ApiError, match="broken"):
        asyncio.run(talk.choices([user("sum")], n=2))
    assert talk.session.trajectories() == []


def test_the_response_length_covers_all_turns_from_the_first_reply():
    talk = Talk(style("llama").tokenizer, response_length=40)
    messages = [user("sum " * 50), talk.ask([user("sum " * 50)], "a"), user("b")]
    messages += [talk.ask(messages, "c" * 99), user("d")]
    (trajectory,) = talk.session.trajectories()
    assert len(trajectory) - trajectory.mask.index(1) == 40
    with pytest.raises(ApiError) as refusal:
        talk.ask(messages, "e")
    assert refusal.value.code == "context_length_exceeded"


def test_the_template_s_end_of_turn_token_stops_a_reply():
    tokenizer = copy.deepcopy(style("chatml").tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    assert Template(tokenizer).stop_ids == set(tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]))


def test_routes_that_forks_share_are_held_and_asked_for_once():
    talk, messages = Talk(style("chatml").tokenizer), []
    for number in range(20):
        messages.append(user(f"sum {number}"))
        messages.append(talk.ask(messages, THOUGHT))
    trajectories = talk.session.trajectories()
    for trajectory in trajectories:
        assert trajectory.routes[:-1].tolist() == [route(mark, 0) for mark in fingerprints(trajectory.token_ids)[:-1]]
    held = sum(turn.sample.routes.untyped_storage().nbytes() for turn in talk.session.turns) // 2
    assert len(trajectories) == 20 and held < len(trajectories[-1]) + 20 * len(THOUGHT)


def test_reasoning_effort_reaches_the_template():
    tokenizer = copy.deepcopy(style("chatml").tokenizer)
    tokenizer.chat_template = "{{ 'Effort: ' + reasoning_effort if reasoning_effort }}" + tokenizer.chat_template
    talk = Talk(tokenizer)
    talk.ask([user("sum")], "4", reasoning_effort="high")
    assert tokenizer.decode(talk.prompt).startswith("Effort: high<|im_start|>")
    talk.ask([user("sum")], "4", reasoning_effort="none")
    assert tokenizer.decode(talk.prompt).endswith("<think>\n\n</think>\n\n")
