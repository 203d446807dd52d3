"""Fetches a batch's routes from veRL's queue during the recompute, and keeps them for the update.

Routes are over nine tenths of a batch's bytes. veRL would have every rank fetch them all before each of its passes.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.transferqueue_utils import BatchMeta

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.replicas import Replicas
from tim_adapters.verl.compat import QUEUE_BRIDGE
from tim_adapters.verl.fields import QUEUED_ROW_FIELD, ROUTES_FIELD
from tim_adapters.verl.sampled import rows_of
from tim_plugin.data.image_check import checksum
from tim_plugin.data.routes import RouteLayout, unrouted
from tim_plugin.errors import describe

# One for the process, so that the ranks of a group exchange routes in the order in which they expect them.
_THREAD = ThreadPoolExecutor(1, "tim-routes")


class BatchRoutes:
    """Holds the routes of the rows that one call has given this rank. `fetch` gets what a `BatchMeta` describes.

    Attributes:
        problem: the error of a fetch that failed. Its rows have no routes, in the update as in the recompute.
    """

    def __init__(
        self, meta: Any, token_ids: Any, layout: RouteLayout, fetch: Callable[[Any], TensorDict], replicas: Replicas
    ) -> None:
        self.is_for_reference = bool(meta.extra_info.get("no_lora_adapter"))
        self.problem: str | None = None
        self._meta = meta.select_fields([ROUTES_FIELD])
        self._token_ids = token_ids
        self._token_rows = rows_of(token_ids)
        self._layout = layout
        self._fetch = fetch
        self._replicas = replicas
        # For each row: the routes that it comes with, and its place among them.
        self._arrivals: dict[int, tuple[Future[list[Tensor]], int]] = {}

    def has_rows_of(self, other: "BatchRoutes") -> bool:
        """The queue uses its indexes again, so the tokens are compared too."""
        has_same_indexes = self._meta.global_indexes == other._meta.global_indexes
        return has_same_indexes and self._token_ids.values().equal(other._token_ids.values())

    def expect(self, rows: list[int]) -> None:
        """Starts on a micro-batch's routes, as every rank of the model-parallel group does.

        It cannot wait for the micro-batch's turn, which in a pipeline's last stage comes after that in its first.
        """
        self._request(rows, self._fetch_for_group)

    def read(self, rows: list[int]) -> Tensor:
        """The result is a nested tensor. The queue is asked for a row only once."""
        self._request(rows, self._fetch_alone)
        routes = [arrival.result()[place] for arrival, place in map(self._arrivals.__getitem__, rows)]
        return torch.nested.as_nested_tensor(routes, layout=torch.jagged)

    def _request(self, rows: list[int], fetch: Callable[[list[int]], list[Tensor]]) -> None:
        if missing := [row for row in rows if row not in self._arrivals]:
            arrival = _THREAD.submit(fetch, missing)
            self._arrivals |= {row: (arrival, place) for place, row in enumerate(missing)}

    def _fetch_alone(self, rows: list[int]) -> list[Tensor]:
        try:
            return list(self._fetch(self._meta.select_samples(rows))[ROUTES_FIELD].unbind())
        except Exception as error:
            self.problem = describe(error)
            return [unrouted(self._layout, len(self._token_rows[row])) for row in rows]

    def _fetch_for_group(self, rows: list[int]) -> list[Tensor]:
        """The first rank fetches them, and the others take its copy."""
        lengths = [len(self._token_rows[row]) for row in rows]
        indexes = [self._meta.global_indexes[row] for row in rows]
        key = checksum([*indexes, *(checksum(self._token_rows[row].numpy()) for row in rows)])
        if not self._replicas.sends:
            received = self._replicas.receive(key)
            return self._fetch_alone(rows) if received is None else list(received.split(lengths))
        routes = self._fetch_alone(rows)
        is_regular = [row.shape for row in routes] == [(length, *routes[0].shape[1:]) for length in lengths]
        self._replicas.send(key, torch.cat(routes) if is_regular else None)
        return routes


class QueuedRoutes:
    """One instance serves all roles in a training worker's process.

    Only the actor reads routes, so the others fetch none.
    """

    def __init__(self, layout: RouteLayout, replicas: Replicas) -> None:
        self._layout = layout
        self._replicas = replicas
        self._latest: BatchRoutes | None = None
        self._kept: BatchRoutes | None = None

    @patch(f"{QUEUE_BRIDGE}:_meta_to_realdata", expects=("meta",))
    def _leave_routes(self, original: Original, meta: Any) -> TensorDict:
        """`routing_replay`, V1: fetches a batch without its routes, and numbers its rows."""
        if not isinstance(meta, BatchMeta) or not meta.size or not {ROUTES_FIELD, "input_ids"} <= set(meta.field_names):
            return original(meta)
        data = original(meta.select_fields([name for name in meta.field_names if name != ROUTES_FIELD]))
        if not data["input_ids"].is_nested:  # some of the queue's backends stack rows of one length
            return original(meta)
        self._latest = BatchRoutes(meta, data["input_ids"], self._layout, original, self._replicas)
        data[QUEUED_ROW_FIELD] = torch.arange(meta.size)
        return data

    def for_pass(self, forward_only: bool) -> BatchRoutes:
        """Returns those of the current call.

        A recompute takes them from the queue, and later passes take them from it.
        """
        latest = self._latest
        assert latest is not None
        is_recompute = forward_only and not latest.is_for_reference
        if is_recompute or self._kept is None or not self._kept.has_rows_of(latest):
            self._kept = latest
        return self._kept

    def release(self) -> None:
        self._latest = None
        self._kept = None
