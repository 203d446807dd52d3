"""Exact mode's model as vLLM calls it. vLLM allocates and schedules the cache, and the model reads it in place."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention as CacheLayer
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder

from tim_adapters.vllm import exact_sampler
from tim_plugin.exact.recurrence import States
from tim_plugin.serve.model import ServedModel, Uncached
from tim_plugin.serve.options import ServeOptions
from tim_plugin.serve.pages import PagedRows, Pages
from tim_plugin.serve.step import Attention


class TimExactForCausalLM(ServedModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        model_config = vllm_config.model_config
        options = ServeOptions.of(model_config.hf_config)
        reads_checkpoint = "dummy" not in vllm_config.load_config.load_format
        device = torch.get_default_device()
        super().__init__(model_config.model, options, model_config.dtype, device, get_tp_group(), reads_checkpoint)
        exact_sampler.install()
        # These are never called. They ask vLLM for each layer's pages, and are handed them.
        self._cache_layers = {
            layer: CacheLayer(
                shape.heads,
                max(shape.key_width, shape.value_width),
                1.0,
                shape.key_heads,
                per_layer_sliding_window=shape.window,
                prefix=f"model.layers.{getattr(layer, 'layer_idx', index)}.attn",
                attn_backend=Backend,
            )
            for index, (layer, shape) in enumerate(self.cache_shapes.items())
        }

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.stock.get_input_embeddings()(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **_: object) -> Tensor:
        metadata = get_forward_context().attn_metadata
        if not metadata:
            return self.hidden_states(Uncached(), input_ids, positions)
        step = VllmStep(self._cache_layers, metadata, positions)
        return self.hidden_states(step, input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits(hidden_states)


class VllmStep:
    """It reads only vLLM's persistent buffers, so a CUDA graph that has captured it follows each later batch."""

    def __init__(self, cache_layers: dict[nn.Module, Any], metadata: dict[str, Any], positions: Tensor) -> None:
        self._cache_layers = cache_layers
        self._metadata = metadata
        self._positions = positions
        self._pages: dict[tuple[int, int], Pages] = {}

    def attend(self, call: Attention) -> Tensor:
        layer = self._cache_layers[call.layer]
        batch = self._metadata[layer.layer_name]
        block_size = layer.kv_cache.shape[2]
        rows = PagedRows(layer.kv_cache, block_size, layer.num_kv_heads, layer.head_size)
        group = (id(batch), rows.stride)  # the layers of a group share a block table
        if group not in self._pages:
            self._pages[group] = self._read(batch, block_size, rows.stride)
        return self._pages[group].attend(call, rows.keys, rows.values)

    def states(self, layer: nn.Module) -> States:
        raise NotImplementedError("a hybrid is served by `exact_state`")

    def _read(self, batch: Any, block_size: int, stride: int) -> Pages:
        tokens = len(self._positions)
        table = batch.block_table_tensor[: batch.num_reqs]
        if batch.max_query_len > 1:  # such a step is never captured
            table = table[:, : -(-batch.max_seq_len // block_size)]
        ends = batch.query_start_loc[1 : batch.num_reqs + 1]
        return Pages.of_blocks(table, ends, self._positions, batch.slot_mapping[:tokens], block_size, stride)


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *args: object, **kwargs: object) -> None:  # it is abstract
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: object, *_: object, **__: object) -> object:
        return common_attn_metadata


class _Impl(AttentionImpl):
    def __init__(self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: object, **__: object):
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads

    def forward(self, *_: object, **__: object) -> Tensor:
        raise NotImplementedError("exact mode's model computes attention itself")


class Backend(AttentionBackend):
    """Asks for pages that each lie in one piece."""

    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: _Impl)
    get_builder_cls = staticmethod(lambda: Builder)
    supports_sliding_window = classmethod(lambda _: True)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, *_: object, **__: object
    ) -> tuple[int, ...]:
        return num_blocks, 2, block_size, num_kv_heads, head_size

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[object, ...]:
        """Newer vLLM asks this in place of a shape."""
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return (KVCacheLayout.LBHNC,)
