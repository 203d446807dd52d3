"""Anthropic's Messages, OpenAI's Responses and plain completions, through the makers' own clients."""

import json

import anthropic
import httpx
import openai
import pydantic
import pytest

from tests.proxy.scripted import Engine, proxy
from tests.proxy.styles import SCHEMA, TOOLS, style
from tim_plugin.proxy.access import session_key

MODEL = style("chatml")
ARGUMENTS = {"text": "é", "times": 2}
CALLING = f"<think>\nhm\n</think>\n\nNow {MODEL.call(ARGUMENTS)}"
ASKED = [{"role": "user", "content": "sum"}]
KEY = session_key("secret", "one")
CACHED = {"cache_control": {"type": "ephemeral"}}
REPEAT = {"name": "repeat", "description": "Repeats text."}


class Served:
    def __init__(self, url, engine):
        self.url, self.engine = f"{url}/sessions/one", engine
        self.web = httpx.Client(headers={"x-api-key": KEY}, verify=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
        )
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, _strict_response_validation=True)

    def say(self, *replies):
        for reply in replies:
            self.engine.say(MODEL.tokenizer, reply)

    def records(self):
        return self.web.get(f"{self.url}/trajectories").json()

    def end(self):
        self.web.delete(self.url)
        for kept in (self.engine.script, self.engine.queries, self.engine.answers):
            kept.clear()

    def trained(self):
        pairs = (zip(record["token_ids"], record["mask"], strict=True) for record in self.records())
        return [MODEL.tokenizer.decode([token for token, flag in each if flag]) for each in pairs]

    @property
    def prompt(self):
        return MODEL.tokenizer.decode(self.engine.queries[-1].prompt_ids)


@pytest.fixture
def served():
    with proxy(MODEL.tokenizer, engine := Engine(), key="secret") as url:
        yield Served(url, engine)


def the_chat_api_s_prompt():
    call = {"function": {"name": "repeat", "arguments": ARGUMENTS}}
    said = {"role": "assistant", "content": "Now ", "reasoning_content": "hm", "tool_calls": [call]}
    messages = [{"role": "system", "content": "Be brief."}, *ASKED, said, {"role": "tool", "content": "éé"}]
    return MODEL.tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_s_thinking_and_tool_use(served, stream):
    system, tools = [{"type": "text", "text": "Be brief.", **CACHED}], [{**REPEAT, "input_schema": SCHEMA, **CACHED}]
    options = {"model": "any", "system": system, "tools": tools, "thinking": {"type": "enabled", "budget_tokens": 1024}}

    def create(messages):
        if not stream:
            return served.anthropic.messages.create(messages=messages, max_tokens=2000, **options)
        with served.anthropic.messages.stream(messages=messages, max_tokens=2000, **options) as events:
            return events.get_final_message()

    served.say(CALLING, "Done.")
    first = create(ASKED)
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, use.name, use.input) == ("hm", "Now", "repeat", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "éé"}]}
    messages = [*ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    counted = served.anthropic.messages.count_tokens(messages=messages, **options)
    second = create(messages)
    assert (first.stop_reason, second.stop_reason, second.content[0].text) == ("tool_use", "end_turn", "Done.")
    assert counted.input_tokens == second.usage.input_tokens == len(served.engine.queries[1].prompt_ids)
    assert second.usage.output_tokens == 6 and served.prompt == the_chat_api_s_prompt()
    assert served.trained() == [f"{CALLING}<|im_end|>Done.<|im_end|>"]


def test_anthropic_s_stops_and_a_reply_whose_start_is_given(served):
    served.say("a STOP b", "too long", "It is: 42", "Yes.")
    options = {"model": "any", "max_tokens": 99, "thinking": {"type": "disabled"}}
    stopped = served.anthropic.messages.create(messages=ASKED, stop_sequences=["STOP"], **options)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a ", "stop_sequence", "STOP")
    assert served.prompt.endswith("<think>\n\n</think>\n\n")
    assert served.anthropic.messages.create(messages=ASKED, **options | {"max_tokens": 2}).stop_reason == "max_tokens"
    messages = [*ASKED, {"role": "assistant", "content": "It is:"}]
    rest = served.anthropic.messages.create(messages=messages, stop_sequences=[":"], **options)
    assert (rest.content[0].text, rest.stop_reason) == (" 42", "end_turn")
    served.anthropic.messages.create(
        messages=[*messages, {"role": "assistant", "content": rest.content}, *ASKED], **options
    )
    assert served.trained()[-1] == " 42<|im_end|>Yes.<|im_end|>"


def test_a_thread_that_the_session_does_not_have_is_sent_again_whole(served):
    served.say("one", "two", "three")
    thread = served.anthropic.beta.messages.thread(model="any", max_tokens=99, system="Be brief.")
    thread.send(*ASKED), thread.send(*ASKED)
    assert served.trained() == ["one<|im_end|>two<|im_end|>"]
    httpx.delete(served.url, headers={"x-api-key": KEY})
    assert thread.send(*ASKED).content[0].text == "three"
    assert served.prompt.startswith("<|im_start|>system\nBe brief.") and served.prompt.count("sum") == 3


def test_anthropic_s_errors(served):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    refused = {
        "Images are refused, since the model takes none": {"messages": [{"role": "user", "content": [picture]}]},
        "'web_search_20250305'": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "which is not in tools": {"tool_choice": {"type": "tool", "name": "missing"}},
        "prompt is too long": {"system": "é" * 4096},
        "messages.0.role": {"messages": [{"role": "robot", "content": "x"}]},
    }
    for message, fields in refused.items():
        with pytest.raises(anthropic.BadRequestError, match=message) as error:
            served.anthropic.messages.create(**{"model": "any", "max_tokens": 9, "messages": ASKED} | fields)
        assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        served.anthropic.with_options(api_key="wrong").messages.count_tokens(model="any", messages=ASKED)
    assert not served.engine.queries


def test_anthropic_s_client_takes_the_base_url_of_openai_s(served):
    served.say(MODEL.call(ARGUMENTS) * 2)
    client, choice = (
        served.anthropic.with_options(base_url=str(served.openai.base_url)),
        {"type": "any", "disable_parallel_tool_use": True},
    )
    tools = [{**REPEAT, "input_schema": SCHEMA}]
    (use,) = client.messages.create(
        model="any", max_tokens=999, messages=ASKED, tools=tools, tool_choice=choice
    ).content
    assert use.input == ARGUMENTS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_responses_with_reasoning_and_function_calls(served, by_id, stream):
    tools = [{"type": "function", **REPEAT, "parameters": SCHEMA, "strict": False}]
    options = {"model": "any", "instructions": "Be brief.", "tools": tools, "store": by_id}

    def create(**fields):
        if not stream:
            return served.openai.responses.create(**options, **fields)
        with served.openai.responses.stream(**options, **fields) as events:
            deltas = [event.delta for event in events if event.type.endswith(".delta")]
            assert deltas in (["hm", "Now", '{"text":"é","times":2}'], ["Done."])
            return events.get_final_response()

    served.say(CALLING, "Done.")
    first = create(input="sum")
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, json.loads(call.arguments)) == ("hm", "Now", ARGUMENTS)
    assert first.usage.output_tokens_details.reasoning_tokens == 8
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "éé"}
    if by_id:
        second = create(input=[result], previous_response_id=first.id)
    else:
        with pytest.raises(openai.BadRequestError, match="stored no response"):
            create(input=[result], previous_response_id=first.id)
        second = create(input=[*ASKED, *first.output, result])
    assert (second.status, second.output_text, served.prompt) == ("completed", "Done.", the_chat_api_s_prompt())
    assert served.trained() == [f"{CALLING}<|im_end|>Done.<|im_end|>"]


def test_a_response_that_is_parsed_cut_short_or_refused(served):
    class Sum(pydantic.BaseModel):
        value: int

    served.say('{"value": 4}', "too long")
    assert served.openai.responses.parse(model="any", input="sum", text_format=Sum).output_parsed == Sum(value=4)
    cut = served.openai.responses.create(model="any", input="sum", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "too")
    for name, value in [
        ("background", True),
        ("truncation", "auto"),
        ("tools", [{"type": "web_search"}]),
        ("input", [{"type": "item_reference", "id": "x"}]),
        ("input", []),
    ]:
        with pytest.raises(openai.BadRequestError) as error:
            served.openai.responses.create(**{"model": "any", "input": "sum", name: value})
        assert error.value.param == name


@pytest.mark.parametrize("form", ["text", "stream", "ids"])
def test_a_plain_prompt_that_goes_on_keeps_the_sampled_tokens(served, form):
    served.say(" the answer Observation: 1", " of numbers")
    client = openai.OpenAI(base_url=served.openai.base_url, api_key=KEY)
    options = {"model": "any", "stop": "Observation:", "max_tokens": 99, "logprobs": 0, "stream": form == "stream"}
    first = client.completions.create(prompt="sum:", **options)
    (choice,) = (next(first) if form == "stream" else first).choices
    assert (choice.text, choice.finish_reason) == (" the answer ", "stop")
    (record,) = served.records()
    assert choice.logprobs.token_logprobs == record["rollout_log_probs"][record["turns"][0] :]
    prompt = (
        [*record["token_ids"], *MODEL.tokenizer.encode(" 42")] if form == "ids" else f"sum:{choice.text}Observation: 42"
    )
    client.completions.create(prompt=prompt, **options | {"stream": False})
    assert served.prompt == "sum: the answer Observation: 42"
    assert served.trained() == [" the answer Observation: of numbers<|im_end|>"]
    for wrong in (["a", "b"], [10**6], ""):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="any", prompt=wrong)
