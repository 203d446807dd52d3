"""The calculator agent on Anthropic's client."""

import json
from typing import Any

import anthropic

from examples.calculator.agent import NUMBERS, OPERATIONS, calculate

TOOLS: Any = [{"name": name, "description": f"{name} two numbers", "input_schema": NUMBERS} for name in OPERATIONS]


async def solve(client: anthropic.AsyncAnthropic, messages: list[Any]) -> str:
    for _ in range(3):
        reply = await client.messages.create(model="policy", max_tokens=1024, messages=messages, tools=TOOLS)
        if reply.stop_reason != "tool_use":
            return "".join(block.text for block in reply.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": calculate(block.name, json.dumps(block.input))}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return ""


async def agent(client: Any, sample: dict[str, Any]) -> float:
    # A request may have to wait out a training step.
    async with anthropic.AsyncAnthropic(base_url=str(client.base_url), api_key=client.api_key, timeout=None) as own:
        answer = await solve(own, sample["messages"])
    return float(answer.strip() == sample["reward_model"]["ground_truth"])
