"""Brings the fields that the plugin adds to the actor's device, and does not make the host wait for it.

While one micro-batch runs, a thread gathers those of the next ones in pinned memory, with their routes from the queue.
"""

import inspect
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor
from verl.utils import transferqueue_utils
from verl.utils.device import get_device_id, get_torch_device

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.queued_routes import BatchRoutes, QueuedRoutes
from tim_adapters.verl.actor.replicas import Replicas
from tim_adapters.verl.actor.routes import ROUTES
from tim_adapters.verl.compat import BACKEND, FSDP_BACKEND, MEGATRON_BACKEND
from tim_adapters.verl.fields import HOST_ROWS_FIELD, QUEUED_ROW_FIELD, ROUTES_FIELD, WEIGHTS_FIELD
from tim_plugin import TimError
from tim_plugin.data.accumulator import Sums
from tim_plugin.data.routes import RouteLayout

_FIELDS = ("rollout_log_probs", WEIGHTS_FIELD, ROUTES_FIELD)
# So many micro-batches are gathered beyond the one that runs.
_AHEAD = 2


@dataclass(frozen=True)
class HostRows:
    """A micro-batch's token ids and loss masks on the host, for the checks that would otherwise read them back."""

    ids: Tensor
    masks: Tensor

    @classmethod
    def of(cls, micro_batch: TensorDict) -> "HostRows":
        """Returns those that the loader has left in it, if it has."""
        if HOST_ROWS_FIELD in micro_batch:
            return micro_batch[HOST_ROWS_FIELD]
        return cls(micro_batch["input_ids"].cpu(), micro_batch["loss_mask"].cpu())


class _Gathered(NamedTuple):
    """A field on the host. With `offsets`, its `values` are those of nested rows."""

    values: Tensor
    offsets: Tensor | None = None

    @classmethod
    def of(cls, field: Any) -> "_Gathered":
        if field.is_nested:
            return cls(_pinned(field.values()), _pinned(field.offsets()))
        return cls(_pinned(field))

    def on_device(self) -> Tensor:
        """A nested tensor's own `to` waits for its offsets."""
        values = self.values.to(get_device_id(), non_blocking=True)
        if self.offsets is None:
            return values
        offsets = self.offsets.to(get_device_id(), non_blocking=True)
        lengths = self.offsets.diff().tolist()
        return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))


class Loader:
    """One instance serves one backend.

    Given a `layout`, it also takes over the fetching of routes from veRL's queue.
    """

    def __init__(self, backend: Any, layout: RouteLayout | None, features: Features, replicas: Replicas) -> None:
        self._features = features
        self._queued = QueuedRoutes(layout, replicas) if layout else None
        self._routes: BatchRoutes | None = None
        self._micro_batches: list[TensorDict] = []
        self._gathering: dict[int, Future[dict[str, _Gathered]]] = {}
        # Pinning memory on a thread with no current device would open a context on device 0.
        self._thread = ThreadPoolExecutor(1, "tim-loader", get_torch_device().set_device, (get_device_id(),))
        self._backend_module = sys.modules[inspect.unwrap(type(backend).forward_backward_batch).__module__]
        features.attach(self, on=backend)
        if self._queued:
            features.attach(self._queued, on=transferqueue_utils)

    def drain(self) -> Sums:
        """The update is over, and its routes are let go. There is nothing to count."""
        if self._queued:
            self._queued.release()
        return {}

    @patch(f"{BACKEND}.forward_backward_batch", expects=("data", "loss_function", "forward_only"))
    def _pass(self, original: Original, data: TensorDict, loss_function: object, forward_only: bool = False) -> object:
        """Alignment or `exact`: gathers the plugin's fields ahead of each micro-batch's turn."""
        if self._queued and QUEUED_ROW_FIELD in data:
            self._routes = self._queued.for_pass(forward_only)
        splits_as_verl = hasattr(self._backend_module, "prepare_micro_batches")
        try:
            with _note_order.applied(self, on=self._backend_module) if splits_as_verl else nullcontext():
                return original(data, loss_function, forward_only=forward_only)
        finally:
            self._routes = None
            self.expect([])

    def expect(self, micro_batches: list[TensorDict]) -> None:
        """They will run in this order."""
        self._micro_batches = list(micro_batches)
        self._gathering = {}
        if self._routes:
            for micro_batch in micro_batches:
                self._routes.expect(micro_batch[QUEUED_ROW_FIELD].tolist())

    def load(self, micro_batch: TensorDict) -> TensorDict:
        """Returns a copy with the plugin's fields on the device. veRL moves the others."""
        order = [id(expected) for expected in self._micro_batches]
        if id(micro_batch) in order:
            start = order.index(id(micro_batch)) + 1
        else:
            start = len(order)
        for coming in (micro_batch, *self._micro_batches[start : start + _AHEAD]):
            if id(coming) not in self._gathering:
                self._gathering[id(coming)] = self._thread.submit(_gather, coming.copy(), self._routes)
        fields = self._gathering.pop(id(micro_batch)).result()
        if self._routes and self._routes.problem:
            self._features.skip(ROUTES, TimError(f"routes did not come from veRL's queue: {self._routes.problem}"))
        loaded = micro_batch.exclude(QUEUED_ROW_FIELD).clear_device_()
        if "loss_mask" in micro_batch and micro_batch["input_ids"].is_cpu:
            loaded[HOST_ROWS_FIELD] = NonTensorData(HostRows.of(micro_batch))
        return loaded.update({name: field.on_device() for name, field in fields.items()})


class FsdpLoader(Loader):
    @patch(f"{FSDP_BACKEND}.forward_step", expects=("micro_batch",))
    def _step(self, original: Original, micro_batch: TensorDict, *args: object, **kwargs: object) -> object:
        """Alignment or `exact`: puts those fields on the device without waiting for it."""
        return original(self.load(micro_batch), *args, **kwargs)


class MegatronLoader(Loader):
    @patch(f"{MEGATRON_BACKEND}.forward_step", expects=("batch_iter",))
    def _step(self, original: Original, batch_iter: Iterator[TensorDict], *args: object, **kwargs: object) -> object:
        """Alignment: puts those fields on the device without waiting for it."""
        return original(map(self.load, batch_iter), *args, **kwargs)


@patch("verl.workers.engine.utils:prepare_micro_batches", expects=("data",))
def _note_order(loader: Loader, original: Original, *args: object, **kwargs: object) -> object:
    """Alignment or `exact`: notes the order of a pass's micro-batches."""
    micro_batches, indices = original(*args, **kwargs)
    loader.expect(micro_batches)
    return micro_batches, indices


def _gather(micro_batch: TensorDict, routes: BatchRoutes | None) -> dict[str, _Gathered]:
    fields = {name: micro_batch.get(name, None) for name in _FIELDS}
    if routes:
        fields[ROUTES_FIELD] = routes.read(micro_batch[QUEUED_ROW_FIELD].tolist())
    return {name: _Gathered.of(field) for name, field in fields.items() if isinstance(field, Tensor) and field.is_cpu}


def sent(values: Tensor) -> Tensor:
    """Returns it on the device, with no wait for it."""
    return (_pinned(values) if values.is_cpu else values).to(get_device_id(), non_blocking=True)


def _pinned(values: Tensor) -> Tensor:
    """They stay as they are where there is no accelerator or no pinned memory left."""
    if get_device_id() != "cpu":
        with suppress(RuntimeError):
            return values.pin_memory()
    return values
