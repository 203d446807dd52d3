"""Exact mode with LoRA on SGLang: the adapter travels as ordinary weights, and SGLang's own LoRA stays off."""

from collections.abc import AsyncIterator
from typing import Any

from tim_adapters.patch import Original, patch

_ROLLOUT = "verl.workers.rollout.sglang_rollout"
_LORA_ARGUMENTS = ("enable_lora", "max_lora_rank", "lora_target_modules")


def install() -> None:
    """In each of the run's processes, as it imports veRL."""
    _start_without_lora.install_on_import()
    _send_as_weights.install_on_import()


@patch(f"{_ROLLOUT}.async_sglang_server:SGLangHttpServer.launch_server", expects=())
async def _start_without_lora(original: Original, server: Any, *args: object, **kwargs: object) -> None:
    """`exact` with LoRA, through `TIM_SGLANG_ADAPTER=1`: starts SGLang without its LoRA layers."""
    from sglang.srt.server_args import ServerArgs

    with _drop_arguments.applied(on=ServerArgs):
        await original(server, *args, **kwargs)
    if server.node_rank == 0:
        _name_no_adapter.install(on=server.tokenizer_manager)


@patch("sglang.srt.server_args:ServerArgs.__init__", expects=_LORA_ARGUMENTS)
def _drop_arguments(original: Original, arguments: object, *args: object, **kwargs: object) -> None:
    """`exact` with LoRA, while the server starts: leaves out veRL's arguments for LoRA."""
    original(arguments, *args, **{key: value for key, value in kwargs.items() if key not in _LORA_ARGUMENTS})


@patch("sglang.srt.managers.tokenizer_manager:TokenizerManager.generate_request", expects=("obj", "request"))
def _name_no_adapter(original: Original, obj: Any, request: object = None) -> AsyncIterator[object]:
    """`exact` with LoRA: takes the adapter's name out of each request."""
    obj.lora_path = None
    return original(obj, request)


@patch(f"{_ROLLOUT}.sglang_rollout:ServerAdapter.update_weights", expects=("weights",))
async def _send_as_weights(original: Original, sender: object, *args: object, **kwargs: object) -> None:
    """`exact` with LoRA, through `TIM_SGLANG_ADAPTER=1`: sends the adapter's factors as weights."""
    await original(sender, *args, **kwargs | {"peft_config": None})
