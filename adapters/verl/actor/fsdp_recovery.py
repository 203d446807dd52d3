"""Lets a rank whose forward pass has failed keep up with FSDP's collectives, and leaves FSDP's state sound.

FSDP gathers a unit's weights before the unit runs, and frees them after it. An error is therefore caught inside each
unit, and raised again once FSDP has finished with it. A decoder layer hands its input on instead, so that this rank
still joins the gathers of the later layers, in which the other ranks would wait for ever.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from tim_plugin.align.shadow import shadowed
from tim_plugin.doctor.locate.hooks import hidden_argument
from tim_plugin.doctor.locate.sites import decoder_of
from tim_plugin.errors import describe
from tim_plugin.hf.structure import find_head, inside_fsdp, plain_modules


class _PassAbandonedError(Exception):
    """Ends a forward pass whose first error has been noted."""


class FsdpRecovery:
    """One instance serves one job.

    With `layers_communicate`, as under sequence or expert parallelism, no layer can be passed over.
    """

    def __init__(self, model: nn.Module, layers_communicate: bool) -> None:
        self.error: str | None = None
        self._units = [module for module in model.modules() if _is_unit(module)]
        modules = plain_modules(model)
        layers = {modules[name] for name in decoder_of(model)[1]}
        # A rank that has run these has joined every gather of a pass.
        last = {*layers, inside_fsdp(find_head(model))}
        self._expected = {unit for unit in self._units if inside_fsdp(unit) in last}
        self._skippable = {unit for unit in self._units if inside_fsdp(unit) in layers}
        has_inner_units = any(_is_unit(part) and part is not layer for layer in layers for part in layer.modules())
        if layers_communicate or has_inner_units or len(self._skippable) < len(layers):
            self._skippable = set()
        self._ran: set[nn.Module] = set()
        self._open_units = 0
        self._must_raise = False

    @property
    def is_intact(self) -> bool:
        """Returns whether FSDP has finished with each unit that it started on.

        An error in its own gather leaves one open.
        """
        return not self._open_units

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The inner units are wrapped anew for each pass, outside whatever a feature has put in their place for it."""
        with ExitStack() as stack:
            for root in self._units[:1]:
                self._wrap(root, self._run_root, stack)
            yield

    def _wrap(self, unit: nn.Module, run: Callable[..., Any], stack: ExitStack) -> None:
        # FSDP1 calls a module of its own, with that one's hooks. FSDP2 hooks into the module itself.
        inner = inside_fsdp(unit)
        method = "forward" if inner is unit else "_call_impl"
        stack.enter_context(shadowed(inner, method, partial(run, unit, getattr(inner, method))))
        stack.enter_context(unit.register_forward_pre_hook(self._open, prepend=True))
        stack.enter_context(unit.register_forward_hook(self._raise_if_failed))

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Wraps one micro-batch. Its error is only noted if this rank is still in step with the others."""
        self._ran.clear()
        try:
            yield
        except Exception as error:
            self.error = self.error or describe(error)
            if not (self._skippable and self.is_intact and self._ran >= self._expected):
                raise

    def _open(self, *_: object) -> None:
        self._open_units += 1

    def _run_root(self, root: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for unit in self._units[1:]:
                self._wrap(unit, self._run_unit, stack)
            return self._run_unit(root, *args, **kwargs)

    def _run_unit(self, unit: nn.Module, forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        self._open_units -= 1
        self._ran.add(unit)
        if not (self.error and unit in self._skippable):
            try:
                return forward(*args, **kwargs)
            except Exception as error:  # only its text is kept, since its traceback holds the failed pass's tensors
                self.error = self.error or describe(error)
        if unit in self._skippable:
            given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
            return given[hidden_argument(given)]
        self._must_raise = True
        return None

    def _raise_if_failed(self, *_: object) -> None:
        if self._must_raise:
            self._must_raise = False
            raise _PassAbandonedError


def _is_unit(module: nn.Module) -> bool:
    return isinstance(module, FullyShardedDataParallel) or hasattr(type(module), "_get_fsdp_state")
