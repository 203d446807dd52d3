"""Asks the training ranks to weigh their own rows during the recompute, and adds up what they report.

The driver weighs the batch itself whenever their reports do not cover it as it now stands.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from transfer_queue import KVBatchMeta

from tim_adapters.verl import workers
from tim_adapters.verl.actor import shards
from tim_adapters.verl.actor.shards import Shard
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.fields import SHARD_REQUEST_FIELD
from tim_adapters.verl.sampled import Sampled, column_checksums
from tim_plugin import TimConfig
from tim_plugin.data.accumulator import merge
from tim_plugin.data.rollouts import Measured
from tim_plugin.failures import Failures
from tim_plugin.step.packed import can_correct_shards

_FALLBACK = "the driver weighs the batch in the training ranks' place"


class RankWeighing:
    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._actors: Servers = []
        self._installed: TimConfig | None = None
        self._is_requested = False

    def install(self, actors: Servers, tim: TimConfig) -> None:
        self._actors = actors
        self._installed = None
        if can_correct_shards(tim):
            with self._failures.contained(_FALLBACK):
                workers.call_each(actors, shards.install, tim)
                self._installed = tim

    @contextmanager
    def requested(self, batch: KVBatchMeta, tim: TimConfig, version: int) -> Iterator[None]:
        """The block is the recompute. The ranks are not asked once a correction has been turned off."""
        self._is_requested = self._installed is not None and self._installed.corrections == tim.corrections
        settings = batch.extra_info
        if self._is_requested:
            settings[SHARD_REQUEST_FIELD] = version
        try:
            yield
        finally:
            settings.pop(SHARD_REQUEST_FIELD, None)

    def collect(self) -> list[Shard]:
        """Returns the reports of the latest recompute, or none at all if a rank has failed."""
        was_requested = self._is_requested
        self._is_requested = False
        if was_requested:
            with self._failures.contained(_FALLBACK):
                answers = workers.call_each(self._actors, shards.take_shard, seconds=workers.STEP_SECONDS)
                return [shard for shard in answers if shard]
        return []


def combined(reports: Sequence[Shard], sampled: Sampled) -> Measured | None:
    """Returns None if the batch is not what the ranks saw, as when a user's trainer has changed it since."""
    indexes = [index for shard in reports for index in shard.indexes]
    if sorted(indexes) != sorted(sampled.indexes):
        return None
    checksums = torch.stack([shard.checksums for shard in reports]).sum(0, dtype=torch.int32)
    if not checksums.equal(column_checksums(sampled.columns)):
        return None
    gaps = dict(zip(indexes, (gap for shard in reports for gap in shard.measured.gaps), strict=True))
    return Measured(merge(shard.measured.totals for shard in reports), [gaps[index] for index in sampled.indexes])
