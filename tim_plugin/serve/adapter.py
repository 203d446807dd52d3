"""A LoRA adapter beside the base weights, computed as PEFT does. Merged into bf16, small updates would vanish."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model


class Adapted(NamedTuple):
    rank: int
    scale: float


def low_rank_update(x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return functional.linear(functional.linear(x, a), b) * scale


def adapted_layers(skeleton: Model, adapter: dict[str, Any] | str) -> dict[str, Adapted]:
    """Returns the layers that PEFT gives an adapter, by name. `skeleton` is on the meta device, and stays as it is."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    if isinstance(adapter, str):
        config = LoraConfig.from_pretrained(adapter)
    else:
        config = LoraConfig(**adapter)
    for option in ("use_dora", "modules_to_save", "lora_bias"):
        if getattr(config, option, None):
            raise TimError(f"exact mode cannot serve a LoRA adapter with {option}. Turn that off")
    with torch.device("meta"):
        adapted = get_peft_model(copy.deepcopy(skeleton), config).base_model.model
    layers = {}
    for name, layer in adapted.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if type(layer.base_layer) is not nn.Linear:
            raise TimError(
                f"exact mode serves LoRA on linear layers, and {name} is a {type(layer.base_layer).__name__}. "
                "Leave it out of the adapter's target_modules"
            )
        layers[name] = Adapted(layer.r["default"], layer.scaling["default"])
    return layers


def add_adapter(layer: Any, adapted: Adapted) -> None:
    """Gives a linear layer the factors `lora_A.weight` and `lora_B.weight`, which a sync fills like any other."""
    like = {"bias": False, "device": layer.weight.device, "dtype": layer.weight.dtype}
    layer.lora_A = nn.Linear(layer.in_features, adapted.rank, **like)
    layer.lora_B = nn.Linear(adapted.rank, layer.out_features, **like)

    def add_update(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + low_rank_update(inputs[0], layer.lora_A.weight, layer.lora_B.weight, adapted.scale)

    # Ahead of any gather, since `lora_B` is split as the layer is.
    layer.register_forward_hook(add_update, prepend=True)
