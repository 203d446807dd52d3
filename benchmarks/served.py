"""The model that vLLM and SGLang serve in exact mode, decoding on pages laid out as vLLM's, with no engine."""

import tempfile

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tim_plugin.exact.recurrence import States
from tim_plugin.serve.model import ServedModel
from tim_plugin.serve.options import ServeOptions
from tim_plugin.serve.pages import PagedRows, Pages
from tim_plugin.serve.step import Attention

BLOCK = 16


class Decoder:
    """Has room for `sequences` of `length` tokens, each with its row of `table`."""

    def __init__(self, model: ServedModel, sequences: int, length: int) -> None:
        weight = next(model.parameters())
        blocks = -(-length // BLOCK)
        self.model = model
        self.table = torch.arange(1, sequences * blocks + 1, device=weight.device).view(sequences, blocks)
        self._caches = {}
        for layer, shape in model.cache_shapes.items():
            cache = weight.new_zeros((sequences * blocks + 1, 2, BLOCK, shape.key_heads, shape.key_width))
            self._caches[layer] = PagedRows(cache, BLOCK, shape.key_heads, shape.key_width)

    @classmethod
    def of(
        cls, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, sequences: int, length: int
    ) -> "Decoder":
        """Its weights are zero."""
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            return cls(ServedModel(folder, ServeOptions(), dtype, device), sequences, length)

    @torch.no_grad()
    def step(self, ids: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """The logits after one more token of each sequence."""
        slots = table.gather(1, positions[:, None] // BLOCK)[:, 0] * BLOCK + positions % BLOCK
        ends = torch.arange(1, len(ids) + 1, device=ids.device)
        self._pages = Pages.of_blocks(table, ends, positions, slots, BLOCK, 2 * BLOCK)
        return self.model.logits(self.model.hidden_states(self, ids, positions))

    def attend(self, call: Attention) -> Tensor:
        rows = self._caches[call.layer]
        return self._pages.attend(call, rows.keys, rows.values)

    def states(self, layer: nn.Module) -> States:
        raise NotImplementedError("these pages hold no recurrent state")
