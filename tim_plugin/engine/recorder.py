"""Notes the experts of each step, at less cost than `record_routes` where the model allows."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from tim_plugin.align.routing import record_routes
from tim_plugin.align.shadow import shadowed
from tim_plugin.hf.routers import find_routers
from tim_plugin.hf.structure import is_packed_experts


class StepRouteRecorder:
    """transformers' standard experts module is handed the choice, so there the router need not be intercepted."""

    def __init__(self, model: nn.Module) -> None:
        self._layout = find_routers(model).layout
        self._experts = list(filter(is_packed_experts, model.modules()))
        if len(self._experts) == len(self._layout.moe_layers):
            self._general = None
        else:
            self._general = record_routes(model)
        self._entered = ExitStack()
        self._chosen: list[Tensor] = []

    def __enter__(self) -> None:
        if self._general:
            self._entered.enter_context(self._general)
            return
        self._chosen = []
        for module in self._experts:
            self._entered.enter_context(shadowed(module, "forward", functools.partial(self._note, module.forward)))

    def __exit__(self, *error: object) -> None:
        self._entered.close()

    def _note(
        self, forward: Callable[..., Tensor], hidden_states: Tensor, top_k_index: Tensor, *args: Tensor
    ) -> Tensor:
        self._chosen.append(top_k_index)
        return forward(hidden_states, top_k_index, *args)

    def take(self, device: torch.device) -> Tensor:
        """Returns the routes of the last step, as [tokens, MoE layers, top-k]."""
        if self._general:
            routes = self._general.routes[0]
        else:
            routes = torch.stack([ids.to(device) for ids in self._chosen], 1)
        return routes.to(device, self._layout.dtype)
