"""The one model that vLLM and SGLang serve in exact mode."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tim_plugin.align.head import use_fp32_lm_head
from tim_plugin.align.shadow import shadowed
from tim_plugin.data.sampling_sets import tempered
from tim_plugin.exact.model import make_exact
from tim_plugin.exact.recurrence import Segments, States
from tim_plugin.hf.loading import load_model
from tim_plugin.hf.types import Model
from tim_plugin.serve.adapter import adapted_layers, add_adapter
from tim_plugin.serve.options import ServeOptions
from tim_plugin.serve.sharding import Group, Sharding
from tim_plugin.serve.skeleton import allocate, build_skeleton, stock_config
from tim_plugin.serve.step import Attention, Step, run_step
from tim_plugin.serve.weights import find_place, require_place


class CacheShape(NamedTuple):
    """What one attention layer keeps on this rank."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    window: int | None


class ServedModel(nn.Module):
    """A checkpoint's stock Hugging Face model on the exact kernels, as this rank of `group` holds it.

    Its modules and parameters have the stock model's names. An engine's subclass adds what that engine calls.
    """

    stock: Model

    def __init__(
        self,
        path: str,
        options: ServeOptions,
        dtype: torch.dtype,
        device: torch.device,
        group: Group | None = None,
        reads_checkpoint: bool = False,
    ) -> None:
        super().__init__()
        stock = build_skeleton(stock_config(path, options.overrides), dtype)
        adapted = adapted_layers(stock, options.adapter) if options.adapter else {}
        make_exact(stock)
        if options.fp32_lm_head:
            use_fp32_lm_head(stock)
        self.sharding = Sharding(stock, group, options.expert_parallel)
        cuts = self.sharding.cuts
        for name, adapter in adapted.items():
            layer = stock.get_submodule(name)
            add_adapter(layer, adapter)
            if layer.weight in cuts:
                cuts[layer.lora_B.weight] = cuts[layer.weight]
        self._cuts = allocate(stock, cuts, dtype, device)
        self._path = path
        self.reads_checkpoint = reads_checkpoint
        self.options = options
        self.config = stock.config
        # Outside the module tree, which is the stock model's own.
        vars(self).update(stock=stock, _modules=stock._modules, _parameters=stock._parameters, _buffers=stock._buffers)
        self.cache_shapes = self._probe(device)

    @property
    def language_model(self) -> Any:
        """Returns the stock model without its head, as that head calls it."""
        body = self.stock.base_model
        return body._modules.get("decoder", body)

    def hidden_states(self, step: Step, ids: Tensor, positions: Tensor) -> Tensor:
        """Returns [tokens, width] for a step's flat tokens. `step` is given this rank's heads."""
        output = run_step(self.language_model, _OwnHeads(step, self.sharding), ids.long(), positions.long())
        self._output_type = type(output)
        return output.last_hidden_state[0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The whole model runs with its body's output given, so that its own scales and caps apply."""
        output = self._output_type(last_hidden_state=hidden_states[None])
        ids = hidden_states.new_empty((1, len(hidden_states)), dtype=torch.long)
        with shadowed(self.language_model, "forward", lambda *_, **__: output):
            logits = self.stock(input_ids=ids, use_cache=False).logits[0]
        if self.options.temperature == 1:
            return logits
        return tempered(logits, self.options.temperature)

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Loads whole tensors: first the checkpoint's if the engine reads one, and then any of the trainer's."""
        if self.reads_checkpoint:
            self.reads_checkpoint = False
            self._load_checkpoint(weights)
        else:
            self._load_sync(weights)

    def _load_sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Loads them in place, where a CUDA graph reads them."""
        state = self.state_dict()
        for name, values in weights:
            require_place(state, name, self._cuts).write(name, values)

    def _load_checkpoint(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Loads the tensors in the checkpoint's files.

        If their names are not the model's, transformers reads them again.
        """
        state = self.state_dict()
        written = {tensor.data_ptr(): 0 for tensor in state.values()}  # tied weights share an entry
        for name, values in weights:
            if place := find_place(state, name, self._cuts):
                written[place.whole.data_ptr()] += place.write(name, values)
        base = [tensor for name, tensor in self.named_parameters() if ".lora_" not in name]
        if any(written[tensor.data_ptr()] < tensor.numel() for tensor in base):
            config = stock_config(self._path, self.options.overrides)
            whole = load_model(
                self._path, base[0].dtype, with_tower=self.config.get_text_config() is not self.config, config=config
            )
            self._load_sync(whole.state_dict().items())

    @torch.no_grad()
    def _probe(self, device: torch.device) -> dict[nn.Module, CacheShape]:
        """One token shows each attention layer's shapes and window."""
        step = _Probe()
        token = torch.zeros(1, dtype=torch.long, device=device)
        self.logits(self.hidden_states(step, token, token))
        return step.shapes


class Uncached:
    """A step of an engine's warm-up, from before it has a cache."""

    def attend(self, call: Attention) -> Tensor:
        return call.queries.new_zeros((*call.queries.shape[:2], call.values.shape[2]))

    def states(self, layer: nn.Module) -> States:
        return States(Segments.whole(next(layer.parameters()).new_zeros(2, dtype=torch.long)))


class _Probe(Uncached):
    def __init__(self) -> None:
        self.shapes: dict[nn.Module, CacheShape] = {}

    def attend(self, call: Attention) -> Tensor:
        _, key_heads, key_width = call.keys.shape
        heads = call.queries.shape[1]
        self.shapes[call.layer] = CacheShape(heads, key_heads, key_width, call.values.shape[2], call.window)
        return super().attend(call)


class _OwnHeads:
    """Gives `step` only this rank's heads, also where the layer has gathered them all."""

    def __init__(self, step: Step, sharding: Sharding) -> None:
        self._step = step
        self._sharding = sharding

    def states(self, layer: nn.Module) -> States:
        return self._step.states(layer)

    def attend(self, call: Attention) -> Tensor:
        sharding = self._sharding
        own = call._replace(
            queries=sharding.own_heads(call.layer, call.queries),
            keys=sharding.own_heads(call.layer, call.keys),
            values=sharding.own_heads(call.layer, call.values),
            options=call.options | {"sinks": sharding.own_sinks(call.options["sinks"])},
        )
        return sharding.join_heads(call.layer, self._step.attend(own))
