"""Loads a trainer's weights into the engine's model: packed or per-expert, quantised, and LoRA adapters."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tim_plugin.align.quantized import match_quantization
from tim_plugin.errors import TimError
from tim_plugin.hf.quantization import built_in_scheme, sent_as
from tim_plugin.serve.adapter import low_rank_update
from tim_plugin.serve.weights import require_place

_ADAPTER = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])(?:\.default)?\.weight")


class WeightLoader:
    """Writes synced weights into `model`. With `quantization`, matrices take the values that format can hold."""

    def __init__(self, model: nn.Module, quantization: str | None = None) -> None:
        self.model = model
        if quantization is None:
            self.scheme = None
        else:
            self.scheme = built_in_scheme(quantization, next(model.parameters()).dtype)
        if self.scheme and self.scheme.format.activations:
            match_quantization(model, self.scheme, weights=False)
        self._adapter_hooks: list[RemovableHandle] = []

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replace every parameter. A sync that leaves one out is an error, since it would go stale unnoticed."""
        state = self.model.state_dict()
        written = dict.fromkeys((tensor.data_ptr() for tensor in state.values()), 0)  # tied weights share an entry
        for name, values in weights:
            name = name.replace(".base_layer", "")
            place = require_place(state, name)
            fits = place.part is not None and place.part.shape == values.shape
            if self.scheme and fits and values.dim() > 1 and self.scheme.covers(name):
                if place.is_one_expert:
                    owner = None
                else:
                    owner = self.model.get_submodule(name.rpartition(".")[0])
                # On the engine's device, since a GPU divides otherwise than the host and the trainer rounds on its own.
                scheme = replace(self.scheme, dtype=place.whole.dtype)
                values = scheme.round(values.to(place.whole), *sent_as(name, owner))
            written[place.whole.data_ptr()] += place.write(name, values)
        missing = [
            name for name, tensor in self.model.named_parameters() if written[tensor.data_ptr()] < tensor.numel()
        ]
        if missing:
            raise TimError(f"the sync left out {len(missing)} of the engine's weights, among them {missing[0]}")

    def load_adapter(self, weights: Iterable[tuple[str, Tensor]], peft_config: Mapping[str, Any]) -> None:
        """Replace the LoRA adapter. It runs beside the base weights: merged into bf16, small updates would vanish."""
        merge = "Merge the adapter before the sync: actor_rollout_ref.model.lora.merge=true"
        for option in ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters"):
            if peft_config.get(option):
                raise TimError(f"the built-in engine cannot serve a LoRA adapter with {option}. {merge}")
        factors: dict[str, dict[str, Tensor]] = {}
        for name, values in weights:
            match = _ADAPTER.fullmatch(name)
            if not match:
                raise TimError(f"the built-in engine cannot serve the adapter weight {name}. {merge}")
            factors.setdefault(match[1], {})[match[2]] = values
        for hook in self._adapter_hooks:
            hook.remove()
        scale = peft_config["lora_alpha"] / peft_config["r"]
        self._adapter_hooks = [
            _attach_adapter(self.model.get_submodule(path), pair["A"], pair["B"], scale)
            for path, pair in factors.items()
        ]


def _attach_adapter(layer: nn.Module, a: Tensor, b: Tensor, scale: float) -> RemovableHandle:
    a, b = (factor.to(next(layer.parameters()), copy=True) for factor in (a, b))
    return layer.register_forward_hook(lambda _, inputs, output: output + low_rank_update(inputs[0], a, b, scale))
