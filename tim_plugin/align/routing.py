"""Routing replay (R3): record the experts that a model picks, and make it use given ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn

from tim_plugin.align.router_hooks import listen
from tim_plugin.data.routes import as_routes, check_experts, signed
from tim_plugin.errors import TimError
from tim_plugin.hf.routers import find_routers

_Self = TypeVar("_Self", bound="_Watcher")


def record_routes(model: nn.Module) -> "RouteRecorder":
    """Returns a context whose `routes` are those of the latest forward pass inside it."""
    return RouteRecorder(model)


def replay_routes(model: nn.Module, routes: object) -> "RouteReplay":
    """Returns a context in which `model` uses `routes`, [batch, tokens, MoE layers, top-k]. Rows of -1 route live.

    The router's own scores, normalisation and scaling weigh those experts, so it keeps its gradient. A forward
    pass takes its routes along into its backward pass, which may therefore run after the context has closed.
    """
    return RouteReplay(model, routes)


def _backward_pass() -> int:
    """Returns the id of the backward pass that this thread is working for, or -1."""
    return torch._C._current_graph_task_id()


class _Watcher:
    """Follows forward passes, and checks that each one met every router. May be entered again."""

    def __init__(self, model: nn.Module, on_error: Callable[[TimError], None] | None = None) -> None:
        self._routers = find_routers(model)
        self._on_error = on_error
        self.layout = self._routers.layout
        self._unseen: set[int] = set()
        self._exits: list[ExitStack] = []

    def __enter__(self: _Self) -> _Self:
        stack = ExitStack()
        stack.callback(listen(self._routers, self))
        stack.enter_context(self._routers.first_layer.register_forward_pre_hook(self._before, with_kwargs=True))
        stack.enter_context(self._routers.backbone.register_forward_hook(self._after))
        self._exits.append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.pop().close()

    def _before(self, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if _backward_pass() < 0:
            self._unseen = set(range(len(self.layout.moe_layers)))
            self._start(args[0] if args else kwargs["hidden_states"])

    def _after(self, _: nn.Module, args: object, output: Sequence[Tensor]) -> None:
        if _backward_pass() >= 0:
            return
        if self._unseen:
            name = next(router.name for router in self._routers.routers if router.index in self._unseen)
            message = (
                f"the routes of {self._routers.model_name} cannot be replayed: the forward pass skipped {name}. "
                "Switch off the kernel that replaces this MoE block, or routing_replay"
            )
            self.fail(TimError(message))
        self._finish(output[0])

    def fail(self, error: TimError) -> None:
        if self._on_error is None:
            raise error
        self._on_error(error)

    def _start(self, hidden_states: Tensor) -> None:
        """The first MoE layer is about to run on these."""

    def _finish(self, hidden_states: Tensor) -> None:
        """The last layer gave these."""

    def override(self, index: int, live: Tensor) -> Tensor | None:
        return None

    def observe(self, index: int, experts: Tensor) -> None:
        self._unseen.discard(index)


class RouteRecorder(_Watcher):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._shape: tuple[int, ...] = ()
        self._layers: dict[int, Tensor] = {}

    @property
    def routes(self) -> Tensor:
        """Returns int64 [batch, tokens, MoE layers, top-k]. Under replay, the experts that were used."""
        if len(self._layers) != len(self.layout.moe_layers):
            raise TimError("no routes were recorded: run the model inside `with record_routes(model)`")
        device = self._layers[0].device
        layers = [self._layers[index].to(device) for index in range(len(self._layers))]
        return torch.stack(layers, 1).unflatten(0, self._shape)

    def _start(self, hidden_states: Tensor) -> None:
        self._shape = hidden_states.shape[:2]
        self._layers = {}

    def observe(self, index: int, experts: Tensor) -> None:
        super().observe(index, experts)
        if _backward_pass() < 0:
            self._layers[index] = experts


class RouteReplay(_Watcher):
    """If `on_error` takes what a pass would raise, and returns, the routers concerned choose for themselves.

    Checking the experts' ids waits for the device, so a caller that has done so says `is_checked`.
    """

    def __init__(
        self,
        model: nn.Module,
        routes: object,
        on_error: Callable[[TimError], None] | None = None,
        is_checked: bool = False,
    ) -> None:
        super().__init__(model, on_error)
        routes = as_routes(routes, "routes")
        layout = self.layout
        if routes.dim() != 4 or routes.shape[2:] != (len(layout.moe_layers), layout.top_k):
            raise TimError(
                f"routes are shaped {list(routes.shape)}; {self._routers.model_name} needs "
                f"[batch, tokens, {len(layout.moe_layers)}, {layout.top_k}]. Pass an engine's through validate_routes"
            )
        routes = signed(routes, layout)
        if not is_checked:
            check_experts(routes, layout, "routes")
        self._shape = routes.shape[:2]
        self._routes = routes.flatten(0, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
        self._is_absent = self._routes[..., :1] < 0
        self._counts = torch.zeros(2, dtype=torch.long, device=routes.device)
        self._live: dict[int, Tensor] = {}
        self._input: Tensor | None = None

    @property
    def counts(self) -> Tensor:
        """Returns int64 [2], on the model's device, over the forward passes so far: the (token, layer) sites at which
        the router would have picked another set of experts, and all replayed sites.

        Sum them over ranks, then divide.
        """
        return self._counts

    @property
    def disagreement(self) -> float:
        """Returns the share of replayed sites at which the router would have picked otherwise. Waits for the device."""
        differing, sites = self._counts.tolist()
        return differing / max(sites, 1)

    def override(self, index: int, live: Tensor) -> Tensor | None:
        if len(live) != self._routes.shape[1]:
            self.fail(TimError(f"routes cover {self._routes.shape[1]} tokens, but a router saw {len(live)}"))
            return None
        given = self._routes[index].to(live.device)
        if _backward_pass() < 0:
            self._live[index] = live.to(given.dtype)
        is_absent = self._is_absent[index].to(live.device)
        return torch.where(is_absent, live, given).contiguous()  # as topk's are: some routers view them

    def _start(self, hidden_states: Tensor) -> None:
        if hidden_states.shape[:2] != self._shape:
            message = (
                f"routes cover [batch, tokens] = {list(self._shape)}, but the model runs on "
                f"{list(hidden_states.shape[:2])}. Pad, pack and slice them as you do the token ids, with -1 as filler"
            )
            self.fail(TimError(message))
            self._routes = torch.full_like(self._routes, -1)
            self._is_absent = torch.ones_like(self._is_absent)
        self._routes = self._routes.to(hidden_states.device)
        self._is_absent = self._is_absent.to(hidden_states.device)
        self._live = {}
        self._input = hidden_states

    def _finish(self, hidden_states: Tensor) -> None:
        if len(self._live) == len(self._routes):
            self._count()
        if self._live and hidden_states.requires_grad:  # there are none while an inner replay has the say
            _Recompute(self, self._input, hidden_states)
        self._live = {}
        self._input = None

    def _count(self) -> None:
        """Counts all layers at once, with a handful of kernels for the whole pass."""
        given = self._routes
        live = torch.stack([self._live[index].to(given.device) for index in range(len(given))])
        # With top-k first, each comparison runs over long contiguous rows.
        given = given.movedim(-1, 0).contiguous()
        live = live.movedim(-1, 0).contiguous()
        found = given == live[0]
        for column in live[1:]:
            found |= given == column
        replayed = given[0] >= 0
        self._counts = self._counts.to(given.device) + torch.stack([(replayed & ~found.all(0)).sum(), replayed.sum()])


class _Recompute:
    """Replays one forward pass's routes while its gradient crosses the decoder layers, for gradient checkpointing.

    Without it, a backward pass outside the context would recompute with other experts and give a wrong gradient.
    """

    def __init__(self, replay: RouteReplay, first_input: Tensor | None, output: Tensor) -> None:
        self._replay = replay
        self._pass = -1
        self._detach: Callable[[], None] = lambda: None
        output.register_hook(self._attach)
        if first_input is not None and first_input.requires_grad:
            first_input.register_hook(lambda _: self._detach())

    def _attach(self, _: Tensor) -> None:
        self._detach()
        self._pass = _backward_pass()
        self._detach = listen(self._replay._routers, self)
        torch.autograd.Variable._execution_engine.queue_callback(self._detach)

    def override(self, index: int, live: Tensor) -> Tensor | None:
        # A backward pass that raised never detached, and must not steer later passes.
        if _backward_pass() == self._pass:
            return self._replay.override(index, live)
        return None

    def observe(self, index: int, experts: Tensor) -> None:
        pass

    def fail(self, error: TimError) -> None:
        self._replay.fail(error)
