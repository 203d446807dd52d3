"""The `sglang.srt.plugins` entry point. It does nothing unless TIM_SGLANG=1."""

import os

ENABLE = "TIM_SGLANG"


def register() -> None:
    if os.environ.get(ENABLE) == "1":
        from tim_adapters.sglang import head, routes, weights

        for part in (head, routes, weights):
            part.install()
