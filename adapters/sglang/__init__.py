"""The `sglang.srt.plugins` entry point: one more action for SGLang's weight checker. Off unless TIM_SGLANG=1."""

import json
import os
from collections.abc import Iterator
from typing import Any

from tim_adapters.patch import Original, patch

ENABLE = "TIM_SGLANG"
# Followed by the name of a dtype.
ACTION = "tim_checksums:"


def register() -> None:
    if os.environ.get(ENABLE) == "1":
        _handle.install_on_import()


@patch("sglang.srt.utils.weight_checker:WeightChecker.handle", expects=("action",))
def _handle(original: Original, checker: Any, action: str, *args: object, **kwargs: object) -> object:
    """`guard`, through `TIM_SGLANG=1`: one more action, which returns checksums."""
    if not action.startswith(ACTION):
        return original(checker, action, *args, **kwargs)
    from tim_plugin.guard.checksums import of_model

    runner = checker._model_runner
    checksums = of_model(runner.model, action.removeprefix(ACTION), _adapter(runner))
    # SGLang merges and hashes these two keys on the way back.
    return {"checksums": {}, "per_gpu_checksum": "", "tim": json.dumps(checksums)}


def _adapter(runner: Any) -> Iterator[tuple[str, Any]]:
    for adapter in getattr(getattr(runner, "lora_manager", None), "loras", {}).values():
        for layer in adapter.layers:
            yield from layer.weights.items()
