"""Patches one of veRL's FSDP backends to replay routes and sets, and use the float32 head and exact kernels."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils import tensordict_utils as tu
from verl.utils.activation_offload import ActivationHandler
from verl.utils.device import get_device_id
from verl.utils.ulysses import slice_input_tensor

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.draws import MetadataReader, SamplingMetadata, needs_logits, next_places
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.routes import ROUTES, read_routes
from tim_adapters.verl.compat import FSDP_BACKEND, as_fused_output, packed_padding
from tim_plugin import TimError, make_exact, use_fp32_lm_head
from tim_plugin.align.head_check import watch_lm_head
from tim_plugin.align.products import require_tensor_cores
from tim_plugin.align.routing import RouteReplay
from tim_plugin.align.shadow import undone_by
from tim_plugin.align.token_scores import NEEDS_WHOLE_LOGITS, LogitScaling, find_logit_scaling, token_scores
from tim_plugin.data.accumulator import Sums
from tim_plugin.exact.scores import LogitMask, exact_scores
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.structure import find_head

_HEAD = "fp32_lm_head"


class AlignedFsdp:
    def __init__(
        self,
        backend: Any,
        routing_replay: bool,
        fp32_lm_head: bool,
        reader: MetadataReader,
        exact: bool = False,
        features: Features | None = None,
        mask: LogitMask | None = None,
    ) -> None:
        self._backend = backend
        self._reader = reader
        self._exact = exact
        self._mask = mask
        self._features = features or Features()
        self._replays_routes = routing_replay
        self._unchecked_head = fp32_lm_head
        self._metadata = SamplingMetadata()
        self._scaling: LogitScaling | None = None
        self._counts: Tensor | None = None
        self._contexts = ExitStack()
        self._features.attach(self, on=backend)
        model = backend.module
        if routing_replay:
            with self._features.starting(ROUTES):
                self._layout = route_layout(model)
        if fp32_lm_head:
            with self._features.starting(_HEAD) as undo, undone_by(undo, model):
                if not exact:  # which has kernels of its own
                    require_tensor_cores(torch.empty(0, dtype=self._dtype, device=get_device_id()))
                if backend.model_config.enable_activation_offload:
                    _take_out_of_offload(find_head(model))
                use_fp32_lm_head(model)
        if exact:
            with self._features.starting("exact") as undo, undone_by(undo, model):
                make_exact(model)

    @property
    def _dtype(self) -> torch.dtype:
        return getattr(self._backend, "_autocast_dtype", torch.bfloat16)  # as veRL reads it

    def drain(self) -> Sums:
        counts = self._counts
        self._counts = None
        if counts is None:
            return {}
        return dict(zip(("rerouted_sites", "replayed_sites"), counts.tolist(), strict=True))

    @patch(f"{FSDP_BACKEND}.disable_adapter", expects=())
    @contextmanager
    def _as_reference(self, original: Original) -> Iterator[None]:
        """Alignment or `exact`: the reference policy under LoRA routes by itself."""
        replays = self._replays_routes
        self._replays_routes = False
        try:
            with original():
                yield
        finally:
            self._replays_routes = replays

    @patch(f"{FSDP_BACKEND}.forward_step", expects=("micro_batch",))
    def _forward_step(self, original: Original, *args: object, **kwargs: object) -> object:
        """Alignment or `exact`: ends a micro-batch's replay with its forward pass."""
        with self._contexts:
            return original(*args, **kwargs)

    @patch(f"{FSDP_BACKEND}.prepare_model_inputs", expects=("micro_batch",))
    def _inputs(self, original: Original, micro_batch: TensorDict) -> object:
        """Alignment or `exact`: replays routes and sets, and scores with the float32 head or the exact kernels."""
        inputs, output_args = original(micro_batch=micro_batch)
        if self._unchecked_head and self._features.is_on(_HEAD):
            self._check_head(inputs)
        is_fused = tu.get_non_tensor_data(micro_batch, "use_fused_kernels", False)
        if self._backend.engine_config.use_fused_kernels and not is_fused:  # the kernel has come back in this pass
            tu.assign_non_tensor(micro_batch, use_fused_kernels=True)
            inputs, output_args = original(micro_batch=micro_batch)
        model = self._backend.module
        ids = micro_batch["input_ids"]
        lengths = functools.cache(ids.offsets().diff().tolist)  # which waits for the device

        def lay_out(values: Tensor, fill: float) -> Tensor:
            """Returns a value for each token, padded, or packed and sliced, as veRL has just done with the ids."""
            if (padding := packed_padding(output_args)) is None:
                return torch.nn.utils.rnn.pad_sequence(list(values.split(lengths())), True, fill)
            values = torch.cat([values, values.new_full((padding, *values.shape[1:]), fill)])[None]
            if not self._backend.use_ulysses_sp:
                return values
            return slice_input_tensor(values, dim=1, padding=False)

        if self._features.is_on(_HEAD) and not needs_logits(micro_batch):
            scaling = self._scaling
        else:
            scaling = None
        if scaling or self._reader.sets or self._reader.centres or self._exact:
            temperature = lay_out(_by_token(micro_batch["temperature"], ids), 1.0)
            self._metadata = metadata = self._reader.read(micro_batch, lay_out(next_places(ids), 0))
            tokens = lay_out(ids.values().roll(-1), 0)
            entropy = tu.get_non_tensor_data(micro_batch, "calculate_entropy", False)
            if self._exact:
                from_logits = functools.partial(exact_scores, mask=self._mask)
            else:
                from_logits = None
            self._contexts.enter_context(
                token_scores(model, tokens, temperature, metadata.sets, scaling, from_logits, metadata.top_ids, entropy)
            )
        if self._replays_routes and self._features.is_on(ROUTES):
            routes = lay_out(read_routes(micro_batch, self._layout, self._features), -1)
            replay = RouteReplay(model, routes, functools.partial(self._features.fail, ROUTES), is_checked=True)
            self._contexts.enter_context(replay)
            self._contexts.callback(self._count, replay)
        return inputs, output_args

    def _count(self, replay: RouteReplay) -> None:
        self._counts = replay.counts if self._counts is None else self._counts + replay.counts

    @patch(f"{FSDP_BACKEND}.prepare_model_outputs", expects=("output", "output_args", "micro_batch"))
    def _outputs(self, original: Original, output: object, micro_batch: TensorDict, **kwargs: Any) -> object:
        """Alignment or `exact`: takes those scores in place of logits."""
        if type(output) is not dict:
            return original(output=output, micro_batch=micro_batch, **kwargs)
        lengths = micro_batch["input_ids"].offsets().diff()
        micro_batch = micro_batch.copy()
        tu.assign_non_tensor(micro_batch, use_fused_kernels=True, use_remove_padding=True)

        def unpacked(log_probs: Tensor) -> dict[str, Tensor]:
            """Unpacks the result of `token_scores`, through the form that veRL's fused kernels give."""
            scores = {"log_probs": log_probs, "entropy": output["entropy"]}
            fused, output_args = as_fused_output(scores, lengths, kwargs["output_args"])
            return original(output=fused, micro_batch=micro_batch, **kwargs | {"output_args": output_args})

        metadata = self._metadata
        self._metadata = SamplingMetadata()
        if "others" in output:
            centre = self._reader.centre(metadata, output["others"])
        else:
            centre = {}
        return unpacked(output["log_probs"]) | {name: unpacked(values)["log_probs"] for name, values in centre.items()}

    def _check_head(self, inputs: dict[str, Any]) -> None:
        """Runs one more forward pass, once, on every rank alike."""
        self._unchecked_head = False
        model = self._backend.module

        def forward() -> object:
            with torch.autocast(inputs["input_ids"].device.type, self._dtype, enabled=self._dtype != torch.float32):
                return model(**inputs, use_cache=False)

        with torch.no_grad(), watch_lm_head(model) as watch, ExitStack() as stack:
            stack.callback(model.train, model.training)
            model.eval()  # in training, activation offload expects a backward pass after each forward one
            # A head that runs a block at a time sums in another order than the engine.
            self._scaling = None if self._exact else find_logit_scaling(model, forward)
            if self._scaling is None and self._features.falls_back(_HEAD):
                self._features.fail(_HEAD, TimError(NEEDS_WHOLE_LOGITS))
            elif self._scaling is None:
                forward()
        if not watch.float32:
            message = (
                "tim.fp32_lm_head is on, but the trainer's forward pass does not take float32 logits from its output "
                "head. Turn off the kernel that replaces the head, or set ++tim.fp32_lm_head=false"
            )
            self._features.fail(_HEAD, TimError(message))
        self._features.agree()


def _by_token(temperature: float | Tensor, ids: Any) -> Tensor:
    """Expands one value for the batch, or one for each row, without waiting for the device."""
    tokens = ids.values()
    if not isinstance(temperature, Tensor):
        return tokens.new_full(tokens.shape, temperature, dtype=torch.float32)
    lengths = ids.offsets().diff()
    by_row = temperature.to(tokens.device, torch.float32).expand(len(lengths))
    return by_row.repeat_interleave(lengths, output_size=len(tokens))


def _take_out_of_offload(head: nn.Module) -> None:
    """veRL's offload wraps the head as its last layer, which it only counts. It now counts the head's input."""
    handler = inspect.getclosurevars(head.forward).nonlocals.get("handler")
    if isinstance(handler, ActivationHandler):
        del head.forward
        head.register_forward_pre_hook(lambda _, args: handler._sync_func(*args) if head.training else None)
