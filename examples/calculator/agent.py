"""An agent with a calculator. It knows the OpenAI API, and nothing of veRL or tim-plugin."""

import json
import operator
from typing import Any

OPERATIONS = {"add": operator.add, "multiply": operator.mul}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name} two numbers", "parameters": NUMBERS}}
    for name in OPERATIONS
]


def calculate(name: str, arguments: str) -> str:
    try:
        numbers = json.loads(arguments)
        return str(OPERATIONS[name](int(numbers["a"]), int(numbers["b"])))
    except (KeyError, TypeError, ValueError):
        return "error"


async def agent(client: Any, sample: dict[str, Any]) -> float:
    messages = sample["messages"]
    for _ in range(3):
        completion = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        message = completion.choices[0].message
        if not message.tool_calls:
            return float(message.content.strip() == sample["reward_model"]["ground_truth"])
        messages.append(message)
        for call in message.tool_calls:
            result = calculate(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0
