"""Other people's clients hold a tool conversation on Granite's own tokenizer and template."""

import json

import httpx
import openai
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.proxy.scripted import Engine, proxy, spell
from tests.proxy.styles import TOOLS, style


def repeat(text: str, times: int) -> str:
    """Repeats text."""
    return text * times


def official(base_url, stream):
    client, messages = openai.OpenAI(base_url=base_url, api_key="none"), []
    for question in ("Say ab twice, then é thrice.", "Thanks!"):
        messages.append({"role": "user", "content": question})
        while messages[-1]["role"] != "assistant":
            if stream:
                with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as events:
                    completion = events.get_final_completion()
            else:
                completion = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            messages.append(completion.choices[0].message.model_dump())
            for call in completion.choices[0].message.tool_calls or ():
                result = repeat(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return messages[-1]["content"]


def framework(base_url, stream):
    agent, history = Agent(OpenAIChatModel("any", provider=OpenAIProvider(base_url, "none")), tools=[repeat]), None

    async def drain(_, events):
        async for _ in events:
            pass

    for question in ("Say ab twice, then é thrice.", "Thanks!"):
        result = agent.run_sync(question, message_history=history, event_stream_handler=drain if stream else None)
        history = result.all_messages()
    return result.output


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", [official, framework])
@pytest.mark.parametrize("name", ["chatml", pytest.param("granite", marks=pytest.mark.slow)])
def test_a_tool_conversation_is_one_trajectory_of_the_engine_s_tokens(name, agent, stream):
    model, engine = style(name), Engine()
    replies = [model.call({"text": "ab", "times": 2}), model.call({"text": "é", "times": 3}), "Done. ", "Any time."]
    replies = [spell(model.tokenizer, reply) for reply in replies]
    engine.script += replies
    with proxy(model.tokenizer, engine) as url:
        assert agent(f"{url}/sessions/one/v1", stream) == "Any time."
        (record,) = httpx.get(f"{url}/sessions/one/trajectories").json()
    ids = record["token_ids"]
    for query, reply, start in zip(engine.queries, replies, record["turns"], strict=True):
        assert (ids[:start], ids[start : start + len(reply)]) == (query.prompt_ids, reply)
    assert sum(record["mask"]) == sum(map(len, replies))
    text = model.tokenizer.decode(ids)
    assert "abab" in text and "ééé" in text and model.tokenizer.encode(text) != ids
