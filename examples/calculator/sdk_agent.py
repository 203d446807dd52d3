"""The calculator agent in the OpenAI Agents SDK, which speaks the Responses API."""

from typing import Any

from agents import Agent, AgentsException, OpenAIProvider, RunConfig, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


CALCULATOR = Agent(name="calculator", tools=[add, multiply])


async def agent(client: Any, sample: dict[str, Any]) -> float:
    config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
    try:
        result = await Runner.run(CALCULATOR, sample["messages"], max_turns=3, run_config=config)
    except AgentsException:  # too many turns, or a tool that does not exist
        return 0.0
    return float(result.final_output.strip() == sample["reward_model"]["ground_truth"])
