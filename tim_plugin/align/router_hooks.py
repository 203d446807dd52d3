"""Intercepts the `topk` with which each of a model's routers picks its experts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tim_plugin.align.shadow import shadowed
from tim_plugin.errors import TimError
from tim_plugin.hf.routers import SWITCH_OFF, Router, Routers


class Listener(Protocol):
    def override(self, index: int, live: Tensor) -> Tensor | None:
        """Returns the experts to use in place of the router's own, [rows, top-k], or None to have no say."""

    def observe(self, index: int, experts: Tensor) -> None:
        """Receives the experts that the layer will use."""

    def fail(self, error: TimError) -> None:
        """Is called when a router cannot be followed. The forward pass goes on unless this raises."""


class RouterHook(TorchFunctionMode):
    """Stands in for a router's method while it has listeners.

    The mode is entered by the call itself, so it covers the router's few operations and no others, on whichever
    thread makes the call.
    """

    def __init__(self, router: Router, routers: Routers) -> None:
        super().__init__()
        self.router = router
        self.layout = routers.layout
        self.model_name = routers.model_name
        self.listeners: list[Listener] = []
        self.method = getattr(router.module, router.method)
        self.choices = 0
        self.masked: tuple[Tensor, Tensor] | None = None
        self.installed = ExitStack()
        self.installed.enter_context(shadowed(router.module, router.method, self))

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.choices = 0
        try:
            with self:
                result = self.method(*args, **kwargs)
        finally:
            self.masked = None
        if self.choices != 1:
            error = TimError(
                f"the routes of {self.model_name} cannot be replayed: {self.router.name} took the top "
                f"{self.layout.top_k} of {self.layout.experts} experts {self.choices} times; expected once. "
                f"{SWITCH_OFF}, or any kernel that replaces this router"
            )
            for listener in self.listeners:
                listener.fail(error)
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Tensor] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.topk or func is Tensor.topk:
            scores = args[0] if args else kwargs["input"]
            count = args[1] if len(args) > 1 else kwargs["k"]
            # Group-limited routers first call topk within groups and across them, on other shapes.
            if scores.shape[1:] == (self.layout.experts,) and count == self.layout.top_k:
                # Activation offload fails on a tensor that is saved for a backward pass which never takes it.
                with torch.no_grad():
                    live = func(*args, **kwargs)[1]
                return self._choose(scores, live)
        result = func(*args, **kwargs)
        if func is Tensor.masked_fill or func is torch.masked_fill:
            self.masked = (result, args[0])
        return result

    def _choose(self, scores: Tensor, experts: Tensor) -> tuple[Tensor, ...]:
        self.choices += 1
        for listener in reversed(self.listeners):
            if (given := listener.override(self.router.index, experts)) is not None:
                experts = given
                # An expert outside the trainer's own groups must get its score, not the filler that hid it.
                if self.masked and self.masked[0] is scores:
                    scores = self.masked[1]
                break
        for listener in self.listeners:
            listener.observe(self.router.index, experts)
        return torch.return_types.topk((scores.gather(-1, experts), experts))


def listen(routers: Routers, listener: Listener) -> Callable[[], None]:
    """Attach `listener` to every router. The function returned detaches it, and does nothing a second time."""
    hooks = list(_hooks(routers))
    for hook in hooks:
        hook.listeners.append(listener)

    def detach() -> None:
        while hooks:
            hook = hooks.pop()
            hook.listeners.remove(listener)
            if not hook.listeners:
                hook.installed.close()

    return detach


def _hooks(routers: Routers) -> Iterator[RouterHook]:
    for router in routers.routers:
        current = vars(router.module).get(router.method)
        yield current if isinstance(current, RouterHook) else RouterHook(router, routers)
