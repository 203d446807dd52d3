"""A calculator agent that streams and forks, and at the last step asks for what the run cannot give."""

from examples.calculator.agent import TOOLS, calculate

LAST_STEP = 3


async def agent(client, sample):
    if sample["global_steps"] == LAST_STEP:
        await client.chat.completions.create(model="any", messages=sample["messages"], temperature=0.1)
    messages, options = sample["messages"], {"model": "any", "tools": TOOLS, "stop": ["6"]}
    # A draft that is thrown away, and whose first tokens are forced.
    await client.chat.completions.create(messages=messages, max_tokens=16, tool_choice="required", **options)
    for _ in range(2):
        async with client.chat.completions.stream(messages=messages, **options) as stream:
            choice = (await stream.until_done()).current_completion_snapshot.choices[0]
        messages.append(choice.message.model_dump())
        for call in choice.message.tool_calls or ():
            messages.append({"role": "tool", "content": calculate(call.function.name, call.function.arguments)})
        if not choice.message.tool_calls:
            messages.append({"role": "user", "content": "2+2"})
    # Half of them leave the reward to veRL.
    return {"score": len(messages) / 4, "streamed": 1.0} if sample["session_id"] % 2 else None
