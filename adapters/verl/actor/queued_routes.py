"""Leaves a batch's routes in veRL's queue until a micro-batch needs them, and keeps them for the update.

Routes are over nine tenths of a batch's bytes, and veRL would fetch them all before each of its passes.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.transferqueue_utils import BatchMeta

from tim_adapters.patch import Original, patch
from tim_adapters.verl.compat import QUEUE_BRIDGE
from tim_adapters.verl.fields import QUEUED_ROW_FIELD, ROUTES_FIELD
from tim_plugin.data.routes import RouteLayout, unrouted
from tim_plugin.errors import describe


class BatchRoutes:
    """Holds the routes of the rows that one call has given this rank. `fetch` gets what a `BatchMeta` describes.

    Attributes:
        problem: the error of a fetch that failed. Its rows have no routes, in the update as in the recompute.
    """

    def __init__(self, meta: Any, token_ids: Any, layout: RouteLayout, fetch: Callable[[Any], TensorDict]) -> None:
        self.is_for_reference = bool(meta.extra_info.get("no_lora_adapter"))
        self.problem: str | None = None
        self._meta = meta.select_fields([ROUTES_FIELD])
        self._token_ids = token_ids
        self._layout = layout
        self._fetch = fetch
        self._rows: dict[int, Tensor] = {}

    def has_rows_of(self, other: "BatchRoutes") -> bool:
        """The queue uses its indexes again, so the tokens are compared too."""
        has_same_indexes = self._meta.global_indexes == other._meta.global_indexes
        return has_same_indexes and self._token_ids.values().equal(other._token_ids.values())

    def read(self, rows: list[int]) -> Tensor:
        """The result is a nested tensor. The queue is asked for a row only once."""
        if missing := [row for row in rows if row not in self._rows]:
            try:
                found = self._fetch(self._meta.select_samples(missing))[ROUTES_FIELD].unbind()
            except Exception as error:
                self.problem = describe(error)
                lengths = self._token_ids.offsets().diff().tolist()
                found = [unrouted(self._layout, lengths[row]) for row in missing]
            self._rows.update(zip(missing, found, strict=True))
        return torch.nested.as_nested_tensor([self._rows[row] for row in rows], layout=torch.jagged)


class QueuedRoutes:
    """One instance serves all roles in a training worker's process.

    Only the actor reads routes, so the others fetch none.
    """

    def __init__(self, layout: RouteLayout) -> None:
        self._layout = layout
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
        self._latest = BatchRoutes(meta, data["input_ids"], self._layout, original)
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
