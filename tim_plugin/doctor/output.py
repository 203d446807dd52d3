"""Reads all that a run left in a folder or a file: captures, its record, and what the guard saved."""

import itertools
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tim_plugin.data.capture_budget import ANOMALIES
from tim_plugin.data.record import FOLDER, SUFFIX, Record, read_record, record_files
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.diagnosis import RunOutput
from tim_plugin.doctor.evidence.captures import CaptureStats
from tim_plugin.doctor.readers import NoRowsError, read_rows
from tim_plugin.doctor.rows import Row
from tim_plugin.errors import TimError
from tim_plugin.log import progress

RowFilter = Callable[[Iterable[Row]], Iterable[Row]]


def read_output(path: Path, step: int | None = None, watch: RowFilter = iter) -> RunOutput:
    """Reads one `step`, or all. The rows pass through `watch` on their way."""
    if not path.exists():
        raise TimError(f"cannot read {path}: No such file or directory")
    notes: list[str] = []
    files = record_files(path)
    steps: set[int | None] = set()

    def wanted(source: Path) -> Iterator[Row]:
        try:
            for row in progress(read_rows(source, notes), "Reading", "row"):
                steps.add(row.step)
                if step in (None, row.step):
                    yield row
        except NoRowsError:
            if not files:
                raise

    stats = CaptureStats.of(watch(() if files == [path] else wanted(path)))
    if not stats.rows and step is not None and (path / ANOMALIES).is_dir():  # a step that only the guard has saved
        stats = CaptureStats.of(watch(wanted(path / ANOMALIES)))
    if path.is_dir():
        files += _named_records(stats, files, notes)
    record = read_record(files, notes)
    steps.update(record.steps)
    if step is not None and steps and step not in steps:
        known = sorted(number for number in steps if number is not None)
        if known:
            held = f"Its steps are {reprlib.repr(known)}, the last being {known[-1]}"
        else:
            held = "Its rows name no step"
        raise TimError(f"{path} has no step {step}. {held}")
    for row in _first_saved_rows(path):
        if step in (None, row.step):
            stats.note_attachments(row)
    checkpoints = _find_checkpoints(path, files, record)
    return RunOutput(stats, record if step is None else _of_step(record, step), checkpoints, notes)


def _find_checkpoints(path: Path, records: list[Path], record: Record) -> Checkpoints:
    """A record lies in a folder beside its run's checkpoints."""
    for folder in [path, *(file.parent.parent for file in records if file.parent.name == FOLDER)]:
        if found := Checkpoints.find(folder):
            return found
    return Checkpoints(sorted(record.checkpoints))


def _named_records(stats: CaptureStats, found: list[Path], notes: list[str]) -> list[Path]:
    """Captures name their launch's record, which lies beside its checkpoints."""
    names = {file.name for file in found}
    named = [Path(name) for name in sorted(stats.records) if name.endswith(SUFFIX) and Path(name).name not in names]
    readable = [file for file in named if os.path.isfile(file)]
    if missing := [file for file in named if file not in readable]:
        notes.append(f"The run's record was not read, since {missing[0]} is not here. Copy it into this folder.")
    return readable


def _first_saved_rows(path: Path) -> Iterator[Row]:
    """The guard's files repeat rows of the others, and the first of each carries what it found."""
    for prefix in ("anomaly", "diagnosis"):
        for file in sorted(path.rglob(f"{prefix}-*.jsonl*")):
            yield from itertools.islice(read_rows(file, []), 1)


def _of_step(record: Record, step: int) -> Record:
    return Record(
        record.launches,
        record.settings,
        {number: values for number, values in record.steps.items() if number == step},
        {number: sync for number, sync in record.syncs.items() if number == step},
        [incident for incident in record.incidents if incident.covers(step)],
        record.checkpoints,
    )
