"""The `sglang.srt.plugins` entry point: one more action for SGLang's weight checker. Off unless TIM_SGLANG=1."""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

ENABLE = "TIM_SGLANG"
# Followed by the name of a dtype.
ACTION = "tim_checksums:"


def register() -> None:
    if os.environ.get(ENABLE) == "1":
        wrapt.register_post_import_hook(
            lambda module: wrapt.wrap_function_wrapper(module, "WeightChecker.handle", _handle),
            "sglang.srt.utils.weight_checker",
        )


def _handle(original: Callable[..., Any], checker: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    action = args[0] if args else kwargs["action"]
    if not action.startswith(ACTION):
        return original(*args, **kwargs)
    from tim_plugin.guard.checksums import of_model

    runner = checker._model_runner
    checksums = of_model(runner.model, action.removeprefix(ACTION), _adapter(runner))
    # SGLang merges and hashes these two keys on the way back.
    return {"checksums": {}, "per_gpu_checksum": "", "tim": json.dumps(checksums)}


def _adapter(runner: Any) -> Iterator[tuple[str, Any]]:
    for adapter in getattr(getattr(runner, "lora_manager", None), "loras", {}).values():
        for layer in adapter.layers:
            yield from layer.weights.items()
