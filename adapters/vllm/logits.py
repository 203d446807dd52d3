"""vLLM's logits processor, with a float32 head and a temperature of its own."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.compilation import backends
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from tim_adapters.vllm import CONFIG_KEY
from tim_plugin import TimError
from tim_plugin.align.head import fp32_linear


@LogitsProcessor.register_oot
class TimLogitsProcessor(LogitsProcessor):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        settings = get_current_vllm_config().additional_config.get(CONFIG_KEY, {})
        # A draft model's logits keep their type: vLLM stores them in it, to verify against what was proposed.
        self.is_draft = backends.model_tag != "backbone"
        self.temperature = settings.get("temperature", 1.0)
        self.replaces_head = False
        if settings.get("fp32_lm_head") and not self.is_draft:
            if hasattr(self, "head_dtype"):  # vLLM's own, from 0.26
                self.head_dtype = torch.float32
            else:
                self.replaces_head = True

    def forward(self, lm_head: Any, *args: object, **kwargs: object) -> Tensor | None:
        ours: Any = getattr(self, "base_layer", self)  # vLLM's LoRA wrapper calls this with itself as `self`
        head = _in_float32(lm_head) if ours.replaces_head else lm_head
        logits = LogitsProcessor.forward(self, head, *args, **kwargs)
        if logits is None or ours.temperature == 1:
            return logits
        # vLLM's raw log-probs are then after the temperature and before top-k and top-p, as the trainer's are.
        return (logits if ours.is_draft else logits.float()) / ours.temperature


def _in_float32(lm_head: Any) -> SimpleNamespace:
    """A stand-in that multiplies by the head's current weight, so that it follows every update."""
    lm_head = getattr(lm_head, "base_layer", lm_head)  # vLLM adds an adapter's share to the logits afterwards
    method = type(getattr(lm_head, "quant_method", None)).__name__
    if not method.startswith("Unquantized"):
        raise TimError(
            f"fp32_lm_head needs a plain output head in vLLM, and found a {type(lm_head).__name__} with {method}. "
            "Leave the head unquantised, or switch fp32_lm_head off"
        )

    def apply(_: object, hidden_states: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp32_linear(hidden_states, lm_head.weight, bias)

    return SimpleNamespace(quant_method=SimpleNamespace(apply=apply))
