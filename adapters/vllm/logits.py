"""Gives vLLM's logits processor a float32 head and a temperature of its own.

vLLM's one slot for another `LogitsProcessor` is left to hardware plugins, such as vllm-ascend.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tim_adapters.patch import Original, patch
from tim_adapters.vllm import CONFIG_KEY
from tim_plugin import TimError
from tim_plugin.align.head import fp32_linear

_PROCESSOR = "vllm.model_executor.layers.logits_processor:LogitsProcessor"


@dataclass
class _Settings:
    temperature: float
    # A draft model's logits keep their type: vLLM stores them in it, to verify against what was proposed.
    is_draft: bool
    # Under `auto`, a quantised head stays as it is. The driver's check of the log-probs then finds that out.
    head_is_optional: bool
    replaces_head: bool = False
    is_running: bool = False


def install() -> None:
    _read_settings.install_on_import()


@patch(f"{_PROCESSOR}.__init__", expects=("vocab_size",))
def _read_settings(original: Original, processor: Any, *args: object, **kwargs: object) -> None:
    """`fp32_lm_head` or `sampling_replay`, through `TIM_VLLM=1`: each logits processor reads the run's settings."""
    from vllm.compilation import backends
    from vllm.config import get_current_vllm_config

    original(processor, *args, **kwargs)
    given = get_current_vllm_config().additional_config.get(CONFIG_KEY, {})
    is_draft = backends.model_tag != "backbone"
    settings = _Settings(given.get("temperature", 1.0), is_draft, given.get("head_is_optional", False))
    if given.get("fp32_lm_head") and not settings.is_draft:
        if hasattr(processor, "head_dtype"):  # vLLM's own, from 0.26
            processor.head_dtype = torch.float32
        else:
            settings.replaces_head = True
    processor.tim_settings = settings
    _logits.install(on=type(processor))  # which may be a plugin's subclass, with a `forward` of its own


@patch(f"{_PROCESSOR}.forward", expects=("lm_head",))
def _logits(original: Original, caller: Any, lm_head: Any, *args: object, **kwargs: object) -> Tensor | None:
    """`fp32_lm_head` or `sampling_replay`, through `TIM_VLLM=1`: projects in float32, and applies the temperature."""
    processor = getattr(caller, "base_layer", caller)  # vLLM's LoRA wrapper calls this with itself as `self`
    settings = processor.tim_settings
    if settings.is_running:  # a subclass's `forward` has called its parent's
        return original(caller, lm_head, *args, **kwargs)
    if settings.replaces_head:
        lm_head = _in_float32(lm_head, settings.head_is_optional)
    settings.is_running = True
    try:
        logits = original(caller, lm_head, *args, **kwargs)
    finally:
        settings.is_running = False
    if logits is None or settings.temperature == 1:
        return logits
    # vLLM's raw log-probs are then after the temperature and before top-k and top-p, as the trainer's are.
    return (logits if settings.is_draft else logits.float()) / settings.temperature


def _in_float32(given: Any, is_optional: bool) -> Any:
    """Returns a stand-in that multiplies by the head's current weight, so that it follows every update."""
    lm_head = getattr(given, "base_layer", given)  # vLLM adds an adapter's share to the logits afterwards
    method = type(getattr(lm_head, "quant_method", None)).__name__
    if not method.startswith("Unquantized"):
        if is_optional:
            return given
        raise TimError(
            f"fp32_lm_head needs a plain output head in vLLM, and found a {type(lm_head).__name__} with {method}. "
            "Leave the head unquantised, or switch fp32_lm_head off"
        )

    def apply(_: object, hidden_states: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp32_linear(hidden_states, lm_head.weight, bias)

    return SimpleNamespace(quant_method=SimpleNamespace(apply=apply))
