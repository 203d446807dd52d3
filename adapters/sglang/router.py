"""SGLang's routers, with float32 logits."""

import os
from typing import Any

from tim_adapters.patch import Original, patch
from tim_adapters.sglang import FP32_ROUTER
from tim_plugin.align.router import use_fp32_gates


def install() -> None:
    if os.environ.get(FP32_ROUTER) == "1":
        _widen_routers.install_on_import()


@patch("sglang.srt.model_executor.model_runner:ModelRunner.load_model", expects=())
def _widen_routers(original: Original, runner: Any, *args: object, **kwargs: object) -> object:
    """`fp32_router`, through `TIM_SGLANG_FP32_ROUTER=1`: the policy's routers project in float32."""
    from sglang.srt.layers.linear import ReplicatedLinear

    result = original(runner, *args, **kwargs)
    if not runner.is_draft_worker:
        use_fp32_gates(runner.model, ReplicatedLinear, "SGLang")
    return result
