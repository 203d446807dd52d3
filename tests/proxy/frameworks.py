"""Other people's agents, each with its own defaults, on a task that takes two tools.

Usage: python frameworks.py NAME SESSION_URL. Each imports only its own package, so that it runs in any environment.
"""

import asyncio
import json
import os
import sys

# Nothing here may report to its maker, or fetch a list of prices.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
TASK = "Add 2 and 3, and repeat ab that often."
CALLS = [("add", {"a": 2, "b": 3}), ("repeat", {"text": "ab", "times": 5})]
ANSWER = "ababababab"
called = []


def add(a: int, b: int) -> str:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    called.append(("add", {"a": a, "b": b}))
    return str(a + b)


def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: The text.
        times: How often.
    """
    called.append(("repeat", {"text": text, "times": times}))
    return text * times


def agents_sdk(url, stream=False):
    import agents
    import openai

    agent = agents.Agent(name="solver", instructions="Be brief.", tools=list(map(agents.function_tool, (add, repeat))))

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            if not stream:
                return (await agents.Runner.run(agent, TASK, run_config=config)).final_output
            result = agents.Runner.run_streamed(agent, TASK, run_config=config)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


def anthropic_client(url, stream=False):
    import anthropic

    tools, messages = list(map(anthropic.beta_tool, (add, repeat))), [{"role": "user", "content": TASK}]
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        options = {"model": "policy", "max_tokens": 1024, "stream": stream}
        return client.beta.messages.tool_runner(messages=messages, tools=tools, **options).until_done().content[-1].text


def pydantic_ai(url, stream=False, output_type=str, api="OpenAIResponsesModel"):
    import pydantic_ai.models.openai
    from pydantic_ai import Agent
    from pydantic_ai.providers.openai import OpenAIProvider

    async def drain(_, events):
        async for _ in events:
            pass

    model = getattr(pydantic_ai.models.openai, api)("policy", provider=OpenAIProvider(f"{url}/v1", "none"))
    agent = Agent(model, tools=[add, repeat], output_type=output_type)
    return asyncio.run(agent.run(TASK, event_stream_handler=drain if stream else None)).output


def pydantic_ai_typed(url, stream=False):
    """With an output type it demands a tool call at every turn."""
    return pydantic_ai(url, stream, list[str], "OpenAIChatModel")[0]


def smolagents(url):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel("policy", api_base=f"{url}/v1", api_key="none")
    return ToolCallingAgent(list(map(tool, (add, repeat))), model).run(TASK)


def llama_index(url):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    served = {"is_chat_model": True, "is_function_calling_model": True}
    llm = OpenAILike(model="policy", api_base=f"{url}/v1", api_key="none", **served)

    async def run():
        return str(await FunctionAgent(tools=[add, repeat], llm=llm).run(TASK))

    return asyncio.run(run())


def langchain(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="policy", base_url=f"{url}/v1", api_key="none"), [add, repeat])
    return agent.invoke({"messages": [{"role": "user", "content": TASK}]})["messages"][-1].text


def litellm(url, provider="openai"):
    import litellm

    def schema(name, arguments):
        types = {key: {"type": "string" if isinstance(value, str) else "integer"} for key, value in arguments.items()}
        return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": types}}}

    options = {"api_base": f"{url}/v1" if provider == "openai" else url, "api_key": "none"}
    messages, tools = [{"role": "user", "content": TASK}], [schema(*call) for call in CALLS]
    while True:
        messages.append(
            message := litellm.completion(f"{provider}/policy", messages, tools=tools, **options).choices[0].message
        )
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = {"add": add, "repeat": repeat}[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def litellm_anthropic(url):
    return litellm(url, "anthropic")


if __name__ == "__main__":
    os.environ.update(QUIET)
    answer = globals()[sys.argv[1]](sys.argv[2])
    print("\n" + json.dumps([answer, called]))
