"""vLLM's routers, with float32 logits."""

from typing import Any

from tim_adapters.patch import Original, patch
from tim_adapters.vllm import CONFIG_KEY
from tim_plugin.align.router import use_fp32_gates


def install() -> None:
    _widen_routers.install_on_import()


@patch("vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model", expects=("vllm_config",))
def _widen_routers(original: Original, loader: object, vllm_config: Any, *args: object, **kwargs: object) -> object:
    """`fp32_router`, through `TIM_VLLM=1`: the policy's routers project in float32."""
    from vllm.compilation import backends
    from vllm.model_executor.layers.linear import ReplicatedLinear

    model = original(loader, vllm_config, *args, **kwargs)
    if vllm_config.additional_config.get(CONFIG_KEY, {}).get("fp32_router") and backends.model_tag == "backbone":
        use_fp32_gates(model, ReplicatedLinear, "vLLM")
    return model
