"""Registers exact mode's model with vLLM, and turns vLLM's own LoRA off for it. Other models are left alone."""

from typing import Any

from tim_adapters.patch import Original, patch
from tim_plugin.serve.options import ARCHITECTURE, HYBRID_ARCHITECTURE, KEY


def install() -> None:
    from vllm import ModelRegistry

    ModelRegistry.register_model(ARCHITECTURE, f"tim_adapters.vllm.exact_model:{ARCHITECTURE}")
    ModelRegistry.register_model(HYBRID_ARCHITECTURE, f"tim_adapters.vllm.exact_state:{HYBRID_ARCHITECTURE}")
    _configure.install_on_import()


@patch("vllm.engine.arg_utils:EngineArgs.create_engine_config", expects=())
def _configure(original: Original, arguments: Any, *args: object, **kwargs: object) -> object:
    """`exact`, through `TIM_VLLM=1`: names a hybrid's own class, and leaves LoRA to the model."""
    is_exact = isinstance(arguments.hf_overrides, dict) and KEY in arguments.hf_overrides
    if is_exact and _is_hybrid(arguments.model):
        arguments.hf_overrides = arguments.hf_overrides | {"architectures": [HYBRID_ARCHITECTURE]}
    if is_exact and arguments.enable_lora:
        arguments.enable_lora = False
        _no_adapters.install()
    return original(arguments, *args, **kwargs)


def _is_hybrid(model: str) -> bool:
    from tim_plugin.exact.deltanet import is_hybrid
    from tim_plugin.serve.skeleton import stock_config

    return is_hybrid(stock_config(model, {}))


@patch("vllm.v1.engine.async_llm:AsyncLLM.list_loras", expects=())
async def _no_adapters(_original: Original, _engine: object) -> set[int]:
    """`exact` with LoRA: lists no adapter, so that veRL names none in its requests."""
    return set()
