"""Registers exact mode's model with SGLang. Other models are left alone."""

from types import ModuleType

import wrapt

from tim_plugin.serve.options import ARCHITECTURE


def install() -> None:
    wrapt.register_post_import_hook(_register, "sglang.srt.models.registry")


def _register(registry: ModuleType) -> None:
    from tim_adapters.sglang.exact_model import TimExactForCausalLM

    registry.ModelRegistry.models[ARCHITECTURE] = TimExactForCausalLM
