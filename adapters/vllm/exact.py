"""Registers exact mode's model with vLLM, and turns vLLM's own LoRA off for it. Other models are left alone."""

from typing import Any

from tim_adapters.patch import Original, patch
from tim_plugin.serve.options import ARCHITECTURE, KEY


def install() -> None:
    from vllm import ModelRegistry

    ModelRegistry.register_model(ARCHITECTURE, f"tim_adapters.vllm.exact_model:{ARCHITECTURE}")
    _without_lora.install_on_import()


@patch("vllm.engine.arg_utils:EngineArgs.create_engine_config", expects=())
def _without_lora(original: Original, arguments: Any, *args: object, **kwargs: object) -> object:
    """`exact`, through `TIM_VLLM=1`: starts vLLM without its LoRA layers, since the model holds the adapter."""
    if arguments.enable_lora and isinstance(arguments.hf_overrides, dict) and KEY in arguments.hf_overrides:
        arguments.enable_lora = False
        _no_adapters.install()
    return original(arguments, *args, **kwargs)


@patch("vllm.v1.engine.async_llm:AsyncLLM.list_loras", expects=())
async def _no_adapters(_original: Original, _engine: object) -> set[int]:
    """`exact` with LoRA: lists no adapter, so that veRL names none in its requests."""
    return set()
