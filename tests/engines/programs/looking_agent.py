"""An agent whose tool returns a picture. It knows the OpenAI API, and nothing of veRL or tim-plugin."""

import base64
import io

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 190, 30), "blue": (30, 30, 220)}
QUESTION = "Which colour?"
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def picture(colour, seed, side=24):
    noise = np.random.default_rng(seed).integers(-30, 30, (side, side + 8 * (seed % 3), 3))
    return Image.fromarray((noise + COLOURS[colour]).astype(np.uint8))


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


async def agent(client, sample):
    colour = sample["reward_model"]["ground_truth"]
    is_shown = sample["index"] % 2  # the data set's own pictures, and no tool
    messages = sample["messages"] if is_shown else [{"role": "user", "content": QUESTION}]
    options = {"model": "policy", "max_tokens": 24} | ({} if is_shown else {"tools": TOOLS})
    for turn in range(3):
        completion = await client.chat.completions.create(messages=messages, **options)
        message = completion.choices[0].message
        if not message.tool_calls:
            return float(message.content.strip() == colour)
        messages.append(message)
        for call in message.tool_calls:
            seen = {"type": "image_url", "image_url": {"url": data_url(picture(colour, turn + int(sample["index"])))}}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": [seen]})
    return 0.0
