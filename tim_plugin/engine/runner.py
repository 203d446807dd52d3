"""Runs a step's tokens through the model, end to end in one row, on the paged cache."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tim_plugin.engine.attention import KVCache, PagedStep
from tim_plugin.engine.blocks import BLOCK, Blocks
from tim_plugin.engine.graphs import Graphs
from tim_plugin.engine.pipeline import Pipeline
from tim_plugin.engine.recorder import StepRouteRecorder
from tim_plugin.engine.request import Request
from tim_plugin.exact.deltanet import delta_nets
from tim_plugin.exact.model import is_exact, unsupported_reason
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.structure import whole_models
from tim_plugin.hf.types import Model, ModelConfig
from tim_plugin.serve.step import run_step

# With stock kernels, nothing would notice a model that mixes tokens outside attention. So these are the tested ones.
PAGED_FAMILIES = (
    *("gemma3_text", "gpt2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3"),
    *("deepseek_v3", "glm4_moe", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"),
)
_CPU_CACHE_BYTES = 4 << 30


class RequestChunk(NamedTuple):
    request: Request
    start: int
    end: int


def can_page(model: Model) -> bool:
    if is_exact(model):
        return True
    stock = any(type(whole).__module__.startswith("transformers.") for whole in whole_models(model)[:1])
    return stock and model.config.model_type in PAGED_FAMILIES and unsupported_reason(model) is None


def affordable_tokens(model: Model, stages: Sequence[str | torch.device] = (), share: float = 0.5) -> int:
    """Returns how many tokens' keys and values fit in `share` of each GPU's free memory, or in 4 GiB on a CPU."""
    config = model.config.get_text_config()
    heads = _widest(config, "num_key_value_heads") or config.num_attention_heads
    width = _widest(config, "qk_head_dim") or _widest(config, "head_dim")
    width = width or config.hidden_size // config.num_attention_heads
    devices = [torch.device(device) for device in stages] or [model.device]
    memory: float = _CPU_CACHE_BYTES
    if devices[0].type == "cuda":
        memory = min(torch.cuda.mem_get_info(device)[0] for device in devices) * len(devices) * share
    return max(BLOCK, int(memory) // (2 * config.num_hidden_layers * heads * width * model.dtype.itemsize))


def _widest(config: ModelConfig, name: str) -> int:
    """Newer transformers has some settings layer by layer, and then gives none for the whole model."""
    if getattr(config, "is_heterogeneous", False):
        layers = config.per_layer_config
    else:
        layers = [config]
    return max(getattr(layer, name, None) or 0 for layer in layers)


class Runner:
    def __init__(
        self, model: Model, blocks: Blocks, routing_replay: bool, stages: Sequence[str | torch.device]
    ) -> None:
        self.model = model
        self.blocks = blocks
        self.cache = KVCache()
        self.pipeline = Pipeline(model, stages) if len(stages) > 1 else None
        self.graphs: Graphs | None = None
        self.is_recurrent = bool(delta_nets(model))
        if self.is_recurrent:  # a shared prefix's keys come without its state
            blocks.share_prefixes = False
        self._recorder = StepRouteRecorder(model) if routing_replay else None

    def run(self, chunks: list[RequestChunk]) -> tuple[list[Request], Tensor]:
        """Returns the requests whose last token is among these, and their logits."""
        if (self.blocks.highest + 1) * BLOCK > self.cache.slots:
            self.cache.grow((min(2 * self.blocks.highest, self.blocks.capacity) + 1) * BLOCK)
            if self.graphs:
                self.graphs.clear()
        ready = []
        logits = []
        try:
            for part in self.pipeline.micro_batches(chunks) if self.pipeline else [chunks]:
                part = sorted(part, key=lambda chunk: chunk.end - chunk.start > 1)
                ready += [chunk.request for chunk in part if chunk.end == chunk.request.length]
                logits.append(self._run(part))
        except BaseException:
            for chunk in chunks:
                chunk.request.cached = 0 if self.is_recurrent else chunk.start  # some states may have moved on
            raise
        return ready, torch.cat(logits) if self.pipeline else logits[0]

    def _run(self, chunks: list[RequestChunk]) -> Tensor:
        ids = [token for request, start, end in chunks for token in request.ids(start, end)]
        positions = [position for _, start, end in chunks for position in range(start, end)]
        sizes = [end - start for _, start, end in chunks]
        counts = [len(chunk.request.blocks) for chunk in chunks]
        blocks = list(chain.from_iterable(chunk.request.blocks for chunk in chunks))
        ends = zip(chunks, accumulate(sizes), strict=True)
        last = [end - 1 for chunk, end in ends if chunk.end == chunk.request.length]

        def tensors(*lists: list[int]) -> list[Tensor]:
            return [torch.tensor(values, dtype=torch.long, device=self.model.device) for values in lists]

        if self.graphs and len(last) == len(ids):  # a graph's shapes are fixed, so its sequences' blocks are padded
            tables = pad_sequence(list(torch.tensor(blocks).split(counts)), batch_first=True)
            tokens, places = tensors(ids, positions)
            return self.graphs(tokens, places, tables.to(self.model.device))
        if self.is_recurrent:
            self.cache.recurrent.begin_step([chunk.request for chunk in chunks], sizes, *tensors(positions))
        starts = zip(accumulate(counts, initial=0), sizes, strict=False)
        first_blocks = [first for first, size in starts for _ in range(size)]
        return self._forward(sizes.count(1), *tensors(ids, positions, first_blocks, blocks, last))

    def decode(self, ids: Tensor, positions: Tensor, tables: Tensor) -> Tensor:
        """Returns one token for each sequence. On an exact model, the shapes alone decide which operations run."""
        rows = torch.arange(len(ids), device=ids.device)
        return self._forward(len(ids), ids, positions, rows * tables.shape[1], tables.flatten(), rows)

    def _forward(
        self, singles: int, ids: Tensor, positions: Tensor, first_blocks: Tensor, blocks: Tensor, last: Tensor
    ) -> Tensor:
        model = self.model
        exact = is_exact(self.model)
        step = PagedStep(self.cache, exact, positions, first_blocks, blocks, singles)
        with (
            nullcontext() if exact else fast_matmul(model),
            self.pipeline or nullcontext(),
            self._recorder or nullcontext(),
        ):
            logits = run_step(model, step, ids, positions, logits_to_keep=last).logits[0]
        if self._recorder:  # beside the keys, so that a shared prefix brings its routes along
            self.cache.write("routes", step.pages(ids.device).written, self._recorder.take(ids.device))
        return logits

    def release(self, requests: list[Request]) -> None:
        self.cache.recurrent.release(requests)
        for request in requests:
            if "routes" in self.cache.tensors and request.token_ids and request.cached > request.routed:
                routes = self.cache.tensors["routes"].unflatten(0, (-1, BLOCK))[request.blocks].flatten(0, 1)
                request.route_parts.append(routes[request.routed : request.cached].cpu())
            self.blocks.release(request)

    def free_memory(self) -> None:
        """Call this between rollouts, when no request is running."""
        self.cache.tensors.clear()
        self.cache.recurrent.free_memory()
        if self.graphs:
            self.graphs.clear()
