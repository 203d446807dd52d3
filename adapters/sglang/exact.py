"""Registers exact mode's model with SGLang, and imports it only when it is asked for. Other models are left alone."""

from types import ModuleType
from typing import Any

import wrapt

from tim_adapters.patch import Original, patch
from tim_plugin.serve.options import ARCHITECTURE

_REGISTRY = "sglang.srt.models.registry"


def install() -> None:
    wrapt.register_post_import_hook(_announce, _REGISTRY)


def _announce(module: ModuleType) -> None:
    """SGLang asks whether it knows a name before it asks for the class."""
    module.ModelRegistry.models[ARCHITECTURE] = f"tim_adapters.sglang.exact_model:{ARCHITECTURE}"
    _resolve.install()


@patch(f"{_REGISTRY}:_ModelRegistry.resolve_model_cls", expects=("architectures",))
def _resolve(original: Original, registry: Any, architectures: str | list[str]) -> object:
    """`exact`, through `TIM_SGLANG=1`: imports exact mode's model when a config names it."""
    if ARCHITECTURE in (architectures or ()):
        from tim_adapters.sglang.exact_model import TimExactForCausalLM

        registry.models[ARCHITECTURE] = TimExactForCausalLM
    return original(registry, architectures)
