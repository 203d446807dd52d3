"""A data set's prompt as an agent can send it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tim_plugin.data.images import as_base64, as_png, is_image


def with_inline_images(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """veRL's image parts become OpenAI's, with the file inline."""
    return [
        message | {"content": list(map(_inline, message["content"]))}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _inline(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part.get("type") != "image":
        return part
    image: Any = part.get("image") or part.get("path")
    if part.get("bytes"):
        file = part["bytes"]
    elif is_image(image):
        file = as_png(image)
    elif os.path.isfile(path := str(image).removeprefix("file://")):
        file = Path(path).read_bytes()
    else:  # an address, which the proxy refuses unless it holds the data
        return {"type": "image_url", "image_url": {"url": image}}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{as_base64(file)}"}}
