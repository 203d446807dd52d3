"""Takes the temperature that `logits` applies out of each request, so that it acts once."""

import copy
from typing import Any

from tim_adapters.patch import Original, patch
from tim_adapters.vllm import CONFIG_KEY


def install() -> None:
    _divide.install_on_import()


@patch("vllm.v1.engine.async_llm:AsyncLLM.add_request", expects=("request_id", "prompt", "params"))
def _divide(
    original: Original, engine: Any, request_id: str, prompt: object, params: Any, *args: object, **kwargs: object
) -> object:
    """`sampling_replay`, through `TIM_VLLM=1`: divides a request's temperature by the one that the head applies."""
    folded = engine.vllm_config.additional_config.get(CONFIG_KEY, {}).get("temperature", 1.0)
    if folded != 1 and getattr(params, "temperature", 0):
        params = copy.copy(params)
        params.temperature /= folded
    return original(engine, request_id, prompt, params, *args, **kwargs)
