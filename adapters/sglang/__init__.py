"""The `sglang.srt.plugins` entry point. It does nothing unless TIM_SGLANG=1."""

import os

ENABLE = "TIM_SGLANG"
EXACT_ADAPTER = "TIM_SGLANG_ADAPTER"
FP32_ROUTER = "TIM_SGLANG_FP32_ROUTER"


def register() -> None:
    if os.environ.get(ENABLE) == "1":
        from tim_adapters.sglang import exact, head, router, routes, weights

        for part in (exact, head, router, routes, weights):
            part.install()
