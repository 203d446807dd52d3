"""A prompt with images for vLLM's server, whose completions take none.

It renders each image once, and is then given the result with the prompt's ids at another route.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tim_plugin.data.image_check import placeholder_runs
from tim_plugin.data.images import ImageFile
from tim_plugin.errors import TimError
from tim_plugin.remote.protocol import Query

_RENDER = "/v1/chat/completions/render"
_GENERATE = "/inference/v1/generate"
# Processed images are many times the size of their files. Past this, the oldest are rendered again when needed.
_HELD_BYTES = 1 << 30
_NOT_SAMPLING = ("model", "prompt", "return_token_ids", "return_tokens_as_token_ids")


class _Rendered(NamedTuple):
    """`tensors` are in vLLM's own encoding, and fill so many tokens."""

    hash: str
    tensors: str
    length: int


class VllmImages:
    def __init__(self, call: Callable[[str, object], Awaitable[Any]]) -> None:
        self._call = call
        self._rendered: OrderedDict[str, _Rendered] = OrderedDict()

    async def complete(self, query: Query, body: Mapping[str, Any]) -> Any:
        """Takes the body of a completion, and answers as one."""
        images = [await self._render(image, body["model"]) for image in query.images]
        runs = placeholder_runs(np.asarray(query.prompt_ids), query.image_id)
        lengths = [end - start for start, end in runs]
        if lengths != (theirs := [image.length for image in images]):
            raise TimError(f"vllm's processor gives the images {theirs} tokens, where the checkpoint's gives {lengths}")
        features = {
            "mm_hashes": {"image": [image.hash for image in images]},
            "mm_placeholders": {"image": [{"offset": start, "length": end - start} for start, end in runs]},
            "kwargs_data": {"image": [image.tensors for image in images]},
        }
        sampling = {name: value for name, value in body.items() if name not in _NOT_SAMPLING}
        request = {"model": body["model"], "token_ids": query.prompt_ids, "sampling_params": sampling}
        reply = await self._call(_GENERATE, request | {"features": features})
        try:
            return {"choices": [_as_completion(reply["choices"][0])]}
        except (LookupError, TypeError) as error:
            raise TimError(f"vllm's reply at {_GENERATE} lacks token ids or log-probs ({error!r})") from None

    async def _render(self, image: ImageFile, model: str) -> _Rendered:
        if image.digest not in self._rendered:
            message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": image.data_url()}}]}
            reply = await self._call(_RENDER, {"model": model, "messages": [message], "max_tokens": 1})
            self._rendered[image.digest] = _read_rendered(reply)
        self._rendered.move_to_end(image.digest)
        rendered = self._rendered[image.digest]
        while sum(len(held.tensors) for held in self._rendered.values()) > _HELD_BYTES:
            self._rendered.popitem(last=False)
        return rendered


def _read_rendered(reply: Any) -> _Rendered:
    try:
        features = reply["features"]
        place = features["mm_placeholders"]["image"][0]
        tokens = set(reply["token_ids"][place["offset"] :][: place["length"]])
        tensors = features["kwargs_data"]["image"][0]
        if not isinstance(tensors, str):
            raise TypeError("it has no tensors")
        rendered = _Rendered(features["mm_hashes"]["image"][0], tensors, place["length"])
    except (LookupError, TypeError, ValueError) as error:
        raise TimError(f"vllm's reply at {_RENDER} has no processed image ({error!r}): upgrade it") from None
    if len(tokens) > 1:
        raise TimError(
            "this model puts other tokens between an image's placeholders, and vllm's server cannot take such a "
            "prompt as token ids"
        )
    return rendered


def _as_completion(choice: Mapping[str, Any]) -> dict[str, Any]:
    steps = (choice.get("logprobs") or {}).get("content") or []
    top = [{entry["token"]: entry["logprob"] for entry in step["top_logprobs"]} for step in steps]
    return {**choice, "logprobs": {"token_logprobs": [step["logprob"] for step in steps], "top_logprobs": top}}
