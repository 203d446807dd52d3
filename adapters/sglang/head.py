"""What SGLang's own `enable_fp32_lm_head` leaves undone."""

from typing import Any

import torch
from torch import Tensor

from tim_adapters.installed import installed_before
from tim_adapters.patch import Original, patch
from tim_plugin.align.head import fp32_linear


def install() -> None:
    _project.install_on_import(installed_before("sglang", "0.5.18"))


@patch("sglang.srt.layers.logits_processor:LogitsProcessor._compute_lm_head", expects=("hidden_states", "lm_head"))
def _project(
    copies_head: bool,
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`fp32_lm_head`, through `TIM_SGLANG=1`: covers a head under LoRA, and before 0.5.18 spares a copy a step."""
    has_lora = hasattr(lm_head, "apply_lora")
    is_plain = getattr(getattr(lm_head, "weight", None), "dtype", None) in (torch.bfloat16, torch.float16)
    if not (processor.use_fp32_lm_head and is_plain and (has_lora or copies_head)):
        return original(processor, hidden_states, lm_head, *args, **kwargs)
    logits = fp32_linear(hidden_states, lm_head.weight, getattr(lm_head.base_layer, "bias", None) if has_lora else None)
    if has_lora and lm_head.set_lora:  # its kernels add to 16-bit logits
        logits += lm_head.apply_lora(torch.zeros_like(logits, dtype=hidden_states.dtype), hidden_states)
    return logits
