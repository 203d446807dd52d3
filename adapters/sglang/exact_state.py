"""Exact mode's hybrids in SGLang, which keeps the recurrent states in a pool, and copies them for its prefix cache."""

import functools
from typing import Any

from sglang.srt.environ import envs
from torch import Tensor

from tim_adapters.installed import installed_before
from tim_plugin.errors import TimError
from tim_plugin.exact.deltanet import state_shapes
from tim_plugin.exact.recurrence import Segments, States
from tim_plugin.serve.recurrent import SGLANG_SETTINGS


def prepare(engine_config: Any, layers: list[Any]) -> None:
    """This runs while the model is built, which is before SGLang allocates its pool."""
    own = [layer.layer_idx for layer in layers]
    if (pooled := getattr(engine_config.get_text_config(), "linear_layer_ids", [])) != own:
        raise TimError(
            f"the model's recurrent layers are {own}, and SGLang would keep states for {pooled}. It needs a "
            "model_type that it knows, and full_attention_interval in config.json. Otherwise run exact mode with "
            "rollout.name=vllm"
        )
    arguments = _server_arguments()
    for name, allowed in SGLANG_SETTINGS.items():
        if not arguments.disable_radix_cache and getattr(arguments, name, allowed[0]) not in allowed:
            raise TimError(f"an exact hybrid with a prefix cache needs SGLang's {name}={allowed[0]}. Set that")
    envs.SGLANG_MAMBA_CONV_DTYPE.set("float32")
    envs.SGLANG_MAMBA_SSM_DTYPE.set("float32")


def _server_arguments() -> Any:
    if installed_before("sglang", "0.5.19"):
        from sglang.srt.server_args import get_global_server_args

        return get_global_server_args()
    from sglang.srt.runtime_context import get_server_args

    return get_server_args()


class StepStates:
    """It reads the buffers that SGLang fills for its own recurrent kernels, also ahead of a CUDA graph."""

    def __init__(self, batch: Any, requests: Any, positions: Tensor) -> None:
        self._batch = batch
        self._requests = requests
        self._positions = positions

    def of(self, layer: Any) -> States:
        if hasattr(self._requests, "mamba2_layer_cache"):  # before 1.0
            pool = self._requests.mamba2_layer_cache(layer.layer_idx)
        else:
            pool = self._backend.state_layer_cache(layer.layer_idx)
        # SGLang only copies a state whole, so the order within one is ours to choose.
        return States(self._segments, pool.conv[0].mT, pool.temporal.view(-1, *state_shapes(layer)[1]))

    @functools.cached_property
    def _backend(self) -> Any:
        if backend := getattr(self._batch, "attn_backend", None):  # before 0.5.14
            return backend.linear_attn_backend
        from sglang.srt.model_executor.forward_context import get_attn_backend

        return get_attn_backend().linear_attn_backend

    @functools.cached_property
    def _segments(self) -> Segments:
        metadata = self._backend.forward_metadata
        return Segments.of_step(metadata.query_start_loc, metadata.mamba_cache_indices, self._positions)
