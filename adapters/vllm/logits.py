"""vLLM's logits processor, with a float32 head and a temperature of its own."""

from types import SimpleNamespace
from typing import Any, ClassVar

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from tim_adapters.vllm import CONFIG_KEY
from tim_plugin import TimError
from tim_plugin.align.head import fp32_linear


@LogitsProcessor.register_oot
class TimLogitsProcessor(LogitsProcessor):
    # On the class, since vLLM's LoRA wrapper calls this `forward` with itself as `self`. A process holds one model.
    settings: ClassVar[dict[str, float]] = {}

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        TimLogitsProcessor.settings = get_current_vllm_config().additional_config.get(CONFIG_KEY, {})

    def forward(self, lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None = None) -> Tensor | None:
        settings = TimLogitsProcessor.settings
        head = _in_float32(lm_head) if settings.get("fp32_lm_head") else lm_head
        logits = LogitsProcessor.forward(self, head, hidden_states, embedding_bias)
        # vLLM's raw log-probs are then after the temperature and before top-k and top-p, as the trainer's are.
        temperature = settings.get("temperature", 1.0)
        return logits if logits is None or temperature == 1 else logits.float() / temperature


def _in_float32(lm_head: Any) -> SimpleNamespace:
    """A stand-in that multiplies by the head's current weight, so that it follows every update."""
    method = type(getattr(lm_head, "quant_method", None)).__name__
    if not method.startswith("Unquantized") or hasattr(lm_head, "base_layer"):
        raise TimError(
            f"fp32_lm_head needs a plain output head in vLLM, and found a {type(lm_head).__name__} with {method}. "
            "Leave the head unquantised and without LoRA, or switch fp32_lm_head off"
        )

    def apply(_: object, hidden_states: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp32_linear(hidden_states, lm_head.weight, bias)

    return SimpleNamespace(quant_method=SimpleNamespace(apply=apply))
