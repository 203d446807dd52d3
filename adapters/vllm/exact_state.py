"""Exact mode's hybrids in vLLM, which keeps each recurrent state in a page, and copies it for its prefix cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from tim_adapters.vllm import exact_model
from tim_plugin.exact.deltanet import delta_nets, state_shapes
from tim_plugin.exact.recurrence import Segments, States
from tim_plugin.serve.model import Uncached
from tim_plugin.serve.options import ServeOptions
from tim_plugin.serve.recurrent import rank_state_shapes
from tim_plugin.serve.skeleton import stock_config

_DTYPES = (torch.float32, torch.float32)


class TimExactHybridForCausalLM(exact_model.TimExactForCausalLM):
    is_hybrid = True
    supports_mrope = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._state_layers = {layer: _StateLayer(layer) for layer in delta_nets(self.stock)}
        known = vllm_config.compilation_config.static_forward_context
        known.update({layer.prefix: layer for layer in self._state_layers.values()})

    def forward(self, input_ids: Tensor, positions: Tensor, **_: object) -> Tensor:
        if positions.dim() == 2:  # the three axes of M-RoPE, which are equal in text
            positions = positions[0]
        metadata = get_forward_context().attn_metadata
        if not metadata:
            return self.hidden_states(Uncached(), input_ids, positions)
        step = _Step(self._cache_layers, self._state_layers, metadata, positions)
        return self.hidden_states(step, input_ids, positions)

    def get_mrope_input_positions(self, input_tokens: list[int], *_: object, **__: object) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).repeat(3, 1), 0

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> tuple[tuple[int, ...], ...]:
        options = ServeOptions.of(vllm_config.model_config.hf_config)
        config = stock_config(vllm_config.model_config.model, options.overrides)
        return rank_state_shapes(config, vllm_config.parallel_config.tensor_parallel_size)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, _vllm_config: object) -> tuple[torch.dtype, ...]:
        return _DTYPES

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[object, ...]:
        return MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func()

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: set[object]) -> dict[object, tuple[object, ...]]:
        """Newer vLLM asks this instead."""
        return dict.fromkeys(mamba_types, cls.get_mamba_state_copy_func())


class _StateLayer(nn.Module, MambaBase):
    """It is never called. It asks vLLM for one layer's pages, and is handed them as `kv_cache`."""

    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.prefix = f"model.layers.{layer.layer_idx}.linear_attn"
        self._shapes = state_shapes(layer)

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return _DTYPES

    def get_attn_backend(self) -> type:
        return _Backend


class _Batch(NamedTuple):
    common: Any
    block_size: int


class _Builder(exact_model.Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: object, *_: object, **__: object) -> _Batch:
        return _Batch(common_attn_metadata, self.kv_cache_spec.block_size)


class _Backend(exact_model.Backend):
    get_builder_cls = staticmethod(lambda: _Builder)
    is_ssm = classmethod(lambda _: True)


class _Step(exact_model.VllmStep):
    def __init__(
        self,
        cache_layers: dict[nn.Module, Any],
        state_layers: dict[nn.Module, _StateLayer],
        metadata: dict[str, Any],
        positions: Tensor,
    ) -> None:
        super().__init__(cache_layers, metadata, positions)
        self._state_layers = state_layers
        self._segments: dict[int, Segments] = {}

    def states(self, layer: nn.Module) -> States:
        pages: Any = self._state_layers[layer]
        batch = self._metadata[pages.prefix]
        if id(batch) not in self._segments:  # the layers of a group share a block table
            self._segments[id(batch)] = self._read_segments(*batch)
        return States(self._segments[id(batch)], *pages.kv_cache)

    def _read_segments(self, batch: Any, block_size: int) -> Segments:
        """A state lies in the block of its sequence's last token, to which vLLM has copied it before the step."""
        count = batch.num_reqs
        last_blocks = (batch.seq_lens[:count].long() - 1).clamp(min=0) // block_size
        rows = batch.block_table_tensor[:count].gather(1, last_blocks[:, None])[:, 0]
        rows = rows.where(rows > 0, -1)  # vLLM gives block 0 to no request
        return Segments.of_step(batch.query_start_loc[: count + 1], rows, self._positions)
