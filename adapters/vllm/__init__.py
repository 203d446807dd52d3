"""The `vllm.general_plugins` entry point. It does nothing unless TIM_VLLM=1."""

import os

ENABLE = "TIM_VLLM"
# The key in vLLM's `additional_config`: {"fp32_lm_head": bool, "fp32_router": bool, "temperature": float}.
CONFIG_KEY = "tim"


def register() -> None:
    if os.environ.get(ENABLE) == "1":
        from tim_adapters.vllm import exact, logits, prompt_scores, router, routes, temperature

        for part in (exact, logits, prompt_scores, router, routes, temperature):
            part.install()
