"""Exact mode's model as SGLang calls it. SGLang allocates and schedules the cache, and the model reads it in place."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed import get_tp_group
from sglang.srt.layers.logits_processor import LogitsProcessor
from torch import Tensor, nn

from tim_adapters.sglang import exact_sampler, exact_state
from tim_plugin.errors import TimError
from tim_plugin.exact.deltanet import delta_nets
from tim_plugin.exact.recurrence import States
from tim_plugin.serve.model import ServedModel
from tim_plugin.serve.options import ServeOptions
from tim_plugin.serve.pages import Pages, sequence_of_tokens
from tim_plugin.serve.step import Attention


class TimExactForCausalLM(ServedModel):
    def __init__(self, config: Any, **_: object) -> None:
        options = ServeOptions.of(config)
        dtype = torch.get_default_dtype()
        device = torch.get_default_device()
        super().__init__(config.name_or_path, options, dtype, device, get_tp_group(), reads_checkpoint=True)
        if layers := delta_nets(self.stock):
            exact_state.prepare(config, layers)
        exact_sampler.install(options.keeps_sets)
        self.logits_processor = _Head(self.config.get_text_config(), lambda hidden_states: self.logits(hidden_states))

    def post_load_weights(self) -> None:
        """SGLang calls this where it has filled the weights by itself, as with dummy ones."""
        self.reads_checkpoint = False

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any, **_: object) -> object:
        hidden_states = self.hidden_states(_Step(forward_batch, positions), input_ids, positions)
        return self.logits_processor(input_ids, hidden_states, None, forward_batch)


class _Head(LogitsProcessor):
    """SGLang picks the rows that need logits, and scores a prompt from them."""

    def __init__(self, config: object, project: Callable[[Tensor], Tensor]) -> None:
        super().__init__(config)
        self._project = project

    def _get_logits(self, hidden_states: Tensor, _head: None, logits_metadata: Any, *_: object, **__: object) -> Tensor:
        logits = self._project(hidden_states)
        shared = logits_metadata.next_token_logits_buffer  # which all CUDA graphs write to
        if shared is not None and shared.shape == logits.shape:
            return shared.copy_(logits)
        return logits.float()


def pools_of(batch: Any) -> tuple[Any, Any]:
    """Returns the pool of each request's cache rows, and the cache."""
    if hasattr(batch, "token_to_kv_pool"):  # before 0.5.14
        return batch.req_to_token_pool, batch.token_to_kv_pool
    from sglang.srt.model_executor import forward_context

    return forward_context.get_req_to_token_pool(), forward_context.get_token_to_kv_pool()


class _Step:
    """A decode step reads only SGLang's persistent buffers, so a CUDA graph of it follows each later batch."""

    def __init__(self, batch: Any, positions: Tensor) -> None:
        requests, self._pool = pools_of(batch)
        table = requests.req_to_token
        if batch.forward_mode.is_extend():
            table = table[:, : int(batch.seq_lens_cpu.max())]
            sequence = sequence_of_tokens(batch.extend_seq_lens.cumsum(0), len(positions))
        else:
            sequence = torch.arange(len(positions), device=positions.device)
        slots = table[batch.req_pool_indices].flatten().long()
        self._pages = Pages(slots, sequence * table.shape[1], positions + 1, batch.out_cache_loc.long())
        self._states = exact_state.StepStates(batch, requests, positions)

    def states(self, layer: nn.Module) -> States:
        return self._states.of(layer)

    def attend(self, call: Attention) -> Tensor:
        keys = self._pool.get_key_buffer(call.layer.layer_idx)
        values = self._pool.get_value_buffer(call.layer.layer_idx)
        if keys.shape[1:] != call.keys.shape[1:] or keys.dtype != call.keys.dtype or not keys.is_contiguous():
            raise TimError(
                f"SGLang's cache has {keys.dtype} keys shaped {list(keys.shape[1:])}, and the model's are "
                f"{call.keys.dtype} {list(call.keys.shape[1:])}. Run exact mode with rollout.name=vllm or tim"
            )
        return self._pages.attend(call, keys, values)
