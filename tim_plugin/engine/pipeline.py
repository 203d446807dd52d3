"""Splits a model's layers over devices. A step goes through in micro-batches, so that the devices overlap."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tim_plugin.errors import TimError
from tim_plugin.hf.structure import whole_models
from tim_plugin.hf.types import Model

_Item = TypeVar("_Item")


class Pipeline:
    """Each stage holds a run of layers and their KV cache. The embeddings and the head, often tied, stay on the first.

    Kernel launches do not wait, so one thread feeds every stage. Inside the context, activations follow the layers.
    """

    def __init__(self, model: Model, devices: Sequence[str | torch.device]) -> None:
        backbone = whole_models(model)[-1]
        backbone = backbone._modules.get("language_model", backbone)
        count = model.config.get_text_config().num_hidden_layers
        stacks = [child for child in backbone.children() if isinstance(child, nn.ModuleList) and len(child) == count]
        if len(stacks) != 1 or len(devices) > count:
            raise TimError(f"cannot split the {count} layers of {model.config.model_type} over {len(devices)} stages")
        self.devices = [torch.device(device) for device in devices]
        self.stages = {layer: index * len(devices) // count for index, layer in enumerate(stacks[0])}
        places = {module: stage for layer, stage in self.stages.items() for module in layer.modules()}
        for module in model.modules():
            module._apply(functools.partial(Tensor.to, device=self.devices[places.get(module, 0)]), recurse=False)
        self._hooks = ExitStack()

    def micro_batches(self, items: list[_Item]) -> list[list[_Item]]:
        """The batches are in order, since a request may read a prefix that an earlier one computes in the same step."""
        size = -(-len(items) // len(self.devices))
        return [items[first : first + size] for first in range(0, len(items), size)]

    def __enter__(self) -> None:
        for layer, stage in self.stages.items():
            hook = functools.partial(self._move, stage)
            self._hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        self._hooks.enter_context(layer.register_forward_hook(lambda _, args, output: self._move(0, _, output)[0]))

    def __exit__(self, *error: object) -> None:
        self._hooks.close()

    def _move(self, stage: int, _: nn.Module, *values: object) -> tuple[object, ...]:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.devices[stage]), values)
