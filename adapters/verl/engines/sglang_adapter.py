"""Exact mode with LoRA on SGLang: the adapter travels as ordinary weights, and SGLang's own LoRA stays off."""

from collections.abc import AsyncIterator
from typing import Any

from tim_adapters.patch import Original, patch

_ROLLOUT = "verl.workers.rollout.sglang_rollout"


def install() -> None:
    """This runs in each of the run's processes, as it imports veRL."""
    for change in (_start_without_lora, _name_no_adapter, _send_as_weights):
        change.install_on_import()


@patch("sglang.srt.server_args:ServerArgs.__post_init__", expects=())
def _start_without_lora(original: Original, arguments: Any) -> None:
    """`exact` with LoRA, through `TIM_SGLANG_ADAPTER=1`: starts SGLang without its LoRA layers."""
    arguments.enable_lora = None
    arguments.max_lora_rank = None
    arguments.lora_target_modules = None
    original(arguments)


@patch("sglang.srt.managers.tokenizer_manager:TokenizerManager.generate_request", expects=("obj", "request"))
def _name_no_adapter(original: Original, manager: object, obj: Any, request: object = None) -> AsyncIterator[object]:
    """`exact` with LoRA, through `TIM_SGLANG_ADAPTER=1`: takes the adapter's name out of each request."""
    obj.lora_path = None
    return original(manager, obj, request)


@patch(f"{_ROLLOUT}.sglang_rollout:ServerAdapter.update_weights", expects=("weights",))
async def _send_as_weights(original: Original, sender: object, *args: object, **kwargs: object) -> None:
    """`exact` with LoRA, through `TIM_SGLANG_ADAPTER=1`: sends the adapter's factors as weights."""
    await original(sender, *args, **kwargs | {"peft_config": None})
