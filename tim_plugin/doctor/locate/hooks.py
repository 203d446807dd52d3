"""Hooks that show each tensor at some sites to a visitor, which may put another in its place."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from tim_plugin.doctor.locate.sites import Site


class Spot(NamedTuple):
    """One tensor of a forward pass. `blame` is the module that made it."""

    key: str
    blame: str
    layer: str


Visitor = Callable[[Spot, Tensor], Tensor | None]
# Given a tensor: the dimension of its tokens and their positions, -1 for another row's. None if it has no such one.
Layout = Callable[[Tensor], tuple[int, Tensor] | None]


def flat_layout(positions: Callable[[int], Tensor | None]) -> Layout:
    """This is for hidden states of one row or one flat batch, in any order of dimensions.

    `positions` is given their count.
    """

    def layout(values: Tensor) -> tuple[int, Tensor] | None:
        count = values[..., 0].numel()
        found = positions(count)
        if found is None or count not in values.shape[:-1]:
            return None
        return (values.shape.index(count), found)

    return layout


def by_token(values: Tensor, dim: int) -> Tensor:
    return values.movedim(dim, 0).reshape(values.shape[dim], -1)


def with_rows(values: Tensor, dim: int, rows: Tensor) -> Tensor:
    """Returns the inverse of `by_token`, laid out as `values` is."""
    result = values.clone()
    result.movedim(dim, 0).copy_(rows.view(values.movedim(dim, 0).shape))
    return result


class SiteHooks:
    """A failing visitor changes nothing, so that the ranks of a model stay in step. Its error is raised afterwards.

    With `whole`, every tensor that goes in or out is shown. Without, only the hidden states are.
    A caller that has further passes to run with the other ranks gives `errors`, and raises the first of those itself.
    """

    def __init__(
        self, sites: Sequence[Site], visit: Visitor, whole: bool, errors: list[Exception] | None = None
    ) -> None:
        self._sites = sites
        self._visit = visit
        self._whole = whole
        self._calls: Counter[str] = Counter()
        self._running: list[Site] = []
        self._raises = errors is None
        self._errors = [] if errors is None else errors

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for site in self._sites:
                # Outside the module's other hooks, which are part of what it does.
                hook = site.module.register_forward_pre_hook(partial(self._enter, site), with_kwargs=True, prepend=True)
                stack.enter_context(hook)
                stack.enter_context(site.module.register_forward_hook(partial(self._leave, site), with_kwargs=True))
            yield
        if self._raises and self._errors:
            raise self._errors[0]

    def _show(self, key: str, blame: str, layer: str, values: Any) -> Any:
        if not isinstance(values, Tensor) or values.dim() < 2 or values.is_nested or self._errors:
            return values
        try:
            changed = self._visit(Spot(key, blame, layer), values)
        except Exception as error:
            self._errors.append(error)
            return values
        return values if changed is None else changed

    def _enter(self, site: Site, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if self._whole:
            if not self._running:
                self._calls.clear()
            self._calls[site.key] += 1
            # The model and its backbone are given the tokens. Any other's inputs are the work of its caller.
            for name in [name for name in given if self._running and "mask" not in str(name) and name != "input_ids"]:
                key = f"{site.key}/{self._calls[site.key]}/in/{name}"
                given[name] = self._show(key, self._running[-1].name or site.name, site.layer, given[name])
            self._running.append(site)
        elif site.before and (name := hidden_argument(given)) is not None:
            given[name] = self._show(f"{site.key}/in", site.before, site.layer, given[name])
        return tuple(given[index] for index in range(len(args))), {name: given[name] for name in kwargs}

    def _leave(self, site: Site, _: nn.Module, args: object, kwargs: dict[str, Any], output: Any) -> Any:
        if self._whole:
            self._running.pop()
            show = partial(self._show, blame=site.name, layer=site.layer)
            key = f"{site.key}/{self._calls[site.key]}/out"
            if type(output) is tuple:
                return tuple(show(f"{key}/{index}", values=values) for index, values in enumerate(output))
            return show(f"{key}/0", values=output)
        show = partial(self._show, f"{site.key}/out", site.name, site.layer)
        if type(output) is not tuple:
            return show(kwargs.get("output")) if output is None else show(output)  # vLLM's may write into `output`
        hidden = output[0]
        bias = output[1] if len(output) == 2 else None
        if isinstance(bias, Tensor) and bias.dim() == 1:  # Megatron leaves it to its caller
            return show(hidden + bias), bias * 0
        return show(hidden), *output[1:]


def hidden_argument(given: dict[Any, Any]) -> Any:
    """Returns the name or index of the hidden states among a call's arguments."""
    if "hidden_states" in given:
        return "hidden_states"
    return next(
        (name for name, value in given.items() if isinstance(value, Tensor) and value.is_floating_point()), None
    )
