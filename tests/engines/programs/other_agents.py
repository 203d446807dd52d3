"""The examples on the Agents SDK and on Anthropic's client in one run, and agents whose demands force tokens."""

from examples.calculator import anthropic_agent, sdk_agent
from examples.calculator.agent import TOOLS


async def demanding(client, sample):
    options = {"model": "any", "messages": sample["messages"], "tools": TOOLS, "tool_choice": "required"}
    return float(len((await client.chat.completions.create(**options)).choices[0].message.tool_calls or ()) == 1)


async def formal(client, sample):
    """The model knows no such JSON, so tokens are forced in the middle of its reply. In a short one, all are."""
    schema = {"properties": {"sum": {"type": "integer"}}, "required": ["sum"], "type": "object"}
    form = {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}
    length = 1 if sample["session_id"] < len(AGENTS) else 24
    await client.chat.completions.create(
        model="any", messages=sample["messages"], response_format=form, max_tokens=length
    )
    return 0.5


AGENTS = (sdk_agent.agent, anthropic_agent.agent, demanding, formal)


async def agent(client, sample):
    return await AGENTS[sample["session_id"] % len(AGENTS)](client, sample)
