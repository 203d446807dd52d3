"""Notes the experts of each step, at less cost than `record_routes` where the model allows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tim_plugin.align.routing import record_routes
from tim_plugin.hf.routers import find_routers
from tim_plugin.hf.structure import is_packed_experts


class Recorder:
    """transformers' standard experts module is handed the choice, so there the router need not be intercepted."""

    def __init__(self, model: Any) -> None:
        self._layout = find_routers(model).layout
        self._experts = list(filter(is_packed_experts, model.modules()))
        self._general = None if len(self._experts) == len(self._layout.moe_layers) else record_routes(model)
        self._shadowed: list[Any] = []
        self._chosen: list[Tensor] = []

    def __enter__(self) -> None:
        if self._general:
            self._general.__enter__()
            return
        self._chosen, self._shadowed = [], [vars(module).get("forward") for module in self._experts]
        for module in self._experts:
            vars(module)["forward"] = functools.partial(self._note, module.forward)

    def __exit__(self, *error: object) -> None:
        if self._general:
            self._general.__exit__(*error)
            return
        for module, shadowed in zip(self._experts, self._shadowed, strict=True):
            del vars(module)["forward"]
            if shadowed is not None:
                vars(module)["forward"] = shadowed

    def _note(self, forward: Callable[..., Tensor], hidden_states: Tensor, top_k_index: Tensor, *args: Any) -> Tensor:
        self._chosen.append(top_k_index)
        return forward(hidden_states, top_k_index, *args)

    def take(self, device: torch.device) -> Tensor:
        """[tokens, MoE layers, top-k] of the last step."""
        routes = self._general.routes[0] if self._general else torch.stack([ids.to(device) for ids in self._chosen], 1)
        return routes.to(device, self._layout.dtype)
