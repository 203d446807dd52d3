"""The `sglang.srt.plugins` entry point. It does nothing unless one of these variables is 1."""

import os

ENABLE = "TIM_SGLANG"
EXACT_ADAPTER = "TIM_SGLANG_ADAPTER"
FP32_ROUTER = "TIM_SGLANG_FP32_ROUTER"
IMAGES = "TIM_SGLANG_IMAGES"


def register() -> None:
    if os.environ.get(IMAGES) == "1":
        from tim_adapters.sglang import image_cache

        image_cache.install()
    if os.environ.get(ENABLE) == "1":
        from tim_adapters.sglang import exact, head, router, routes, weights

        for part in (exact, head, router, routes, weights):
            part.install()
