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

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_ADAPTER = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])(?:\.default)?\.weight")


class WeightLoader:
    """Writes synced weights into `model`. With `quantization`, matrices take the values that format can hold."""

    def __init__(self, model: nn.Module, quantization: str | None = None) -> None:
        self.model = model
        self.scheme = None if quantization is None else built_in_scheme(quantization, next(model.parameters()).dtype)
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
            whole, part = _find(state, name)
            if part.shape != values.shape:
                raise TimError(f"the sync sent {name} shaped {list(values.shape)}; expected {list(part.shape)}")
            if self.scheme and values.dim() > 1 and self.scheme.covers(name):
                owner = None if _EXPERT.fullmatch(name) else self.model.get_submodule(name.rpartition(".")[0])
                # On the engine's device, since a GPU divides otherwise than the host and the trainer rounds on its own.
                values = replace(self.scheme, dtype=part.dtype).round(values.to(part), *sent_as(name, owner))
            part.copy_(values)
            written[whole.data_ptr()] += part.numel()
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


def _find(state: Mapping[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    """The tensor that holds `name`, and the part of it. Syncs send experts one by one, and transformers packs them."""
    if name in state:
        return state[name], state[name]
    expert = _EXPERT.fullmatch(name)
    if expert:
        prefix, index, kind = expert.groups()
        whole = state.get(f"{prefix}.down_proj" if kind == "down" else f"{prefix}.gate_up_proj")
        if whole is not None:
            part = whole[int(index)]
            return whole, part if kind == "down" else part.chunk(2)[kind == "up"]
    raise TimError(f"the sync sent {name}, which the engine's model does not have")


def _attach_adapter(layer: nn.Module, a: Tensor, b: Tensor, scale: float) -> RemovableHandle:
    linear, (a, b) = nn.functional.linear, (each.to(next(layer.parameters()), copy=True) for each in (a, b))
    return layer.register_forward_hook(lambda _, inputs, output: output + linear(linear(inputs[0], a), b) * scale)
