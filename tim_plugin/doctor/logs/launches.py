"""Joins a run's launches. One that repeats a step with other numbers replaces all from that step on."""

import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tim_plugin.doctor.curves import Curve
from tim_plugin.doctor.logs import names
from tim_plugin.doctor.logs.log_file import MAX_STEPS, LogFile
from tim_plugin.doctor.rows import Array
from tim_plugin.errors import TimError

MAX_BACKWARD_JUMPS = 50_000
# The reward of so many replaced launches is kept, with up to so many steps of each.
_REPLACED_LAUNCHES = 8
_REPLACED_STEPS = 5000


@dataclass
class Joined:
    """`restarts` has the first step that each resume replaced, and `replaced` some of them with the reward before."""

    curves: dict[str, Curve] = field(default_factory=dict)
    restarts: set[int] = field(default_factory=set)
    replaced: deque[tuple[int, Curve]] = field(default_factory=lambda: deque(maxlen=_REPLACED_LAUNCHES))


def in_order(logs: Sequence[LogFile]) -> list[LogFile]:
    """Files whose names differ from a number on, as by a job's id or a time, go by that. Others go by first step."""

    def family(log: LogFile) -> str:
        return re.split(r"[0-9]", str(log.path))[0]

    def natural(log: LogFile) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", str(log.path))]

    starts = {family(log): log.steps[0] for log in sorted(logs, key=lambda log: -log.steps[0])}
    return sorted(logs, key=lambda log: (starts[family(log)], natural(log), log.steps[0]))


def join(logs: Sequence[LogFile], has_all_metrics: bool) -> Joined:
    """Unless each file `has_all_metrics` of its launch, it replaces only those that it has."""
    if sum(len(log.steps) for log in logs) > MAX_STEPS:
        raise TimError(f"{logs[0].path} and the files beside it log more than {MAX_STEPS:,} steps. Pass fewer")
    logged = [np.frombuffer(log.steps, np.int64) for log in logs]
    steps = np.concatenate(logged) if len(logs) > 1 else logged[0]
    if not (steps[1:] > steps[:-1]).all():
        steps = np.unique(steps)
    table = {name: np.full(len(steps), np.nan, np.float32) for log in logs for name in log.columns}
    joined = Joined()
    filled = 0  # no slot from this one on holds a value
    for slots, columns in _stretches(logs, steps):
        conflict = _first_conflict(table, slots, columns) if slots[0] < filled else None
        if conflict is not None:
            _note_restart(joined, table, steps, conflict, filled)
            for name in table if has_all_metrics else columns:
                table[name][conflict:filled] = np.nan
        for name, values in columns.items():
            is_logged = ~np.isnan(values)
            table[name][slots[: len(values)][is_logged]] = values[is_logged]
        filled = max(filled, int(slots[-1]) + 1)
    for name, values in table.items():
        joined.curves[name] = Curve(steps, values).where(~np.isnan(values))
    return joined


def _stretches(logs: Sequence[LogFile], steps: Array) -> Iterator[tuple[Array, dict[str, Array]]]:
    """Yields runs of rows whose steps rise: their places in `steps`, and their columns, which may end early."""
    for log in logs:
        slots = np.searchsorted(steps, np.frombuffer(log.steps, np.int64)).astype(np.int32)
        jumps = np.flatnonzero(slots[1:] < slots[:-1]) + 1
        if len(jumps) > MAX_BACKWARD_JUMPS:
            raise TimError(f"the step of {log.path} goes back more than {MAX_BACKWARD_JUMPS:,} times. Sort it by step")
        columns = {name: np.frombuffer(column, np.float32) for name, column in log.columns.items()}
        for start, end in itertools.pairwise([0, *jumps.tolist(), len(slots)]):
            yield slots[start:end], {name: column[start:end] for name, column in columns.items()}


def _first_conflict(table: dict[str, Array], slots: Array, columns: dict[str, Array]) -> int | None:
    """A line that Ray or Slurm repeats, or prints late, has no other numbers, and so starts no launch."""
    conflicts = []
    for name, values in columns.items():
        held = table[name][slots[: len(values)]]
        differs = (held < values) | (held > values)
        if name in names.CURVES and differs.any():
            conflicts.append(int(slots[differs.argmax()]))
    return min(conflicts, default=None)


def _note_restart(joined: Joined, table: dict[str, Array], steps: Array, conflict: int, filled: int) -> None:
    step = int(steps[conflict])
    joined.restarts.add(step)
    if name := next((name for name in names.REWARD if name in table), None):
        reward = Curve(steps, table[name])[max(filled - _REPLACED_STEPS, 0) : filled]
        joined.replaced.append((step, reward[np.isfinite(reward.values)]))
