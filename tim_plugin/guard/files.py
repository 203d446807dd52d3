"""Saves the batches that show an anomaly and the results of live diagnoses, within the captures' disk budget."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from tim_plugin.config.schema import CaptureConfig
from tim_plugin.data.capture import CaptureWriter
from tim_plugin.data.capture_budget import ANOMALIES, held_bytes, row_bytes
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.errors import TimError

# This share of the budget stays open to these files, however much of it the steps' captures have taken.
_RESERVED_SHARE = 0.1
# They often lie on the disk of the checkpoints, so one file takes no more than this share of what is free there.
_FREE_SHARE = 0.01


class AnomalyFiles:
    """The files in `folder`/anomalies."""

    def __init__(self, folder: Path, budget: CaptureConfig) -> None:
        self._folder = folder.expanduser().absolute()
        self._budget = budget

    def save(
        self,
        prefix: str,
        step: int,
        rollouts: Rollouts,
        trainer: Rows | None,
        rows: list[int],
        extras: Mapping[int, Mapping[str, object]] | None,
        facts: Mapping[str, object],
    ) -> Path:
        """Saves as many of the first `rows` as there is room for. Raises if no file was written."""
        room = self._room()
        if row_bytes(rollouts, rows[0]) > room:
            raise TimError("there is no room for it within tim.capture.total_bytes, or on the disk")
        writer = CaptureWriter(self._folder / ANOMALIES, prefix, min(room, self._budget.step_bytes or room))
        writer.write_rows(step, rollouts, trainer, rows, extras, in_batch_order=False, **facts)
        if not writer.wait() or writer.failures:
            raise TimError("writing it failed, or took too long")
        return writer.path(step)

    def _room(self) -> int:
        existing = next(path for path in (self._folder, *self._folder.parents) if path.exists())
        room = _FREE_SHARE * shutil.disk_usage(existing).free
        if total := self._budget.total_bytes:
            held = held_bytes(self._folder)
            room = min(room, max(total - held.steps, _RESERVED_SHARE * total) - held.anomalies)
        return int(room)
