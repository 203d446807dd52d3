"""The run's record: a small append-only file for each launch. docs/api.md describes the format."""

import json
import secrets
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from tim_plugin.data.findings import UNKNOWN, Finding, Incident
from tim_plugin.data.run_info import RunInfo
from tim_plugin.errors import TimError
from tim_plugin.log import Throttle, logger

FORMAT = 1
FOLDER = "tim"
SUFFIX = ".record"
# How long training waits for the disk to take a line, and at the end of the run for the last.
_PATIENCE_SECONDS = 0.05
_CLOSE_SECONDS = 10.0
# While the disk takes nothing, this many lines wait in memory.
_PENDING_LINES = 4096
_LINE_BYTES = 1 << 20
_LARGEST = 1e60  # beyond float32, and its square is still a float
_LOST_FINDING = Finding(UNKNOWN, "unknown", 1, "The line that describes it is damaged.", "Look in the run's log.")
_FINITE = ConfigDict(allow_inf_nan=False)


@dataclass(frozen=True)
class Settings:
    """What is switched on. A launch starts with one, and has another whenever a feature is turned off."""

    __pydantic_config__ = _FINITE

    version: str
    features: list[str]
    guard: str
    info: RunInfo
    captures: str | None = None
    format: int = FORMAT
    type: Literal["settings"] = "settings"


@dataclass(frozen=True)
class StepValues:
    """Some of a step's numbers. They come in several entries, as they become known."""

    __pydantic_config__ = _FINITE

    step: int
    values: dict[str, Annotated[float, Field(gt=-_LARGEST, lt=_LARGEST)]]
    type: Literal["step"] = "step"


@dataclass(frozen=True)
class Sync:
    """The check of the sync before `step`. `verified` is 0 where it was not checked, or did not land."""

    __pydantic_config__ = _FINITE

    step: int
    version: int | None
    verified: float
    faults: list[str]
    type: Literal["sync"] = "sync"


@dataclass(frozen=True)
class IncidentState:
    """The latest of one incident, which has a `number` within its launch. The finding is given when it changes."""

    __pydantic_config__ = _FINITE

    number: int
    first_step: int
    last_step: int
    state: Literal["open", "repaired", "passed"]
    finding: Finding | None = None
    type: Literal["incident"] = "incident"


@dataclass(frozen=True)
class Checkpoint:
    """The weights after `step` were saved. They are `sound` if no batch that led to them had a known fault."""

    step: int
    sound: bool
    type: Literal["checkpoint"] = "checkpoint"


class _Header(BaseModel):
    """What the first line of every format has."""

    format: int = FORMAT


Entry = Settings | StepValues | Sync | IncidentState | Checkpoint
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="type")])


class RecordWriter:
    """Writes on a thread, so that no failure and no stalled disk reaches training. No `folder` is no file."""

    def __init__(self, folder: Path | None) -> None:
        # Names sort in the order of their launches.
        run = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}-{secrets.token_hex(3)}"
        self.path = folder and folder / FOLDER / f"{run}{SUFFIX}"
        self._pending: deque[str] = deque(maxlen=_PENDING_LINES)
        self._may_be_torn = False
        self._thread: threading.Thread | None = None
        self._throttle = Throttle()

    def add_step(self, step: int, values: Mapping[str, float | None]) -> None:
        """JSON has no NaN, so a value that is not finite is stored as 1 under `NAME_non_finite`."""
        stored = {}
        for name, value in values.items():
            if value is not None and abs(value) < _LARGEST:
                stored[name] = float(f"{value:.6g}")
            elif value is not None:
                stored[f"{name}_non_finite"] = 1.0
        if stored:
            self.add(StepValues(step, stored))

    def add(self, entry: Entry) -> None:
        if self.path:
            self._pending.append(json.dumps(asdict(entry), separators=(",", ":")) + "\n")
            if not self._is_writing():
                self._flush(_PATIENCE_SECONDS)

    def wait(self) -> None:
        if self._thread:
            self._thread.join(_CLOSE_SECONDS)
        if not self._is_writing() and self._pending:
            self._flush(_CLOSE_SECONDS)

    def _is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _flush(self, seconds: float) -> None:
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()
        self._thread.join(seconds)

    def _write(self) -> None:
        assert self.path
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                if self._may_be_torn:
                    file.write("\n")
                while self._pending:
                    file.write(self._pending[0])
                    file.flush()
                    self._pending.popleft()
            self._may_be_torn = False
        except OSError as error:
            self._may_be_torn = True
            if self._throttle.is_due("write"):
                logger.warning("The run's record cannot be written to %s: %s. Training goes on.", self.path, error)


@dataclass
class Record:
    """All launches of a run. Where one repeats a step, as after a resume, its numbers replace the earlier ones."""

    launches: int = 0
    settings: Settings | None = None
    steps: dict[int, dict[str, float]] = field(default_factory=dict)
    syncs: dict[int, Sync] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    # For the step of each checkpoint, whether it was trained only on sound batches.
    checkpoints: dict[int, bool] = field(default_factory=dict)

    def series(self, name: str) -> dict[int, float]:
        return {step: values[name] for step, values in sorted(self.steps.items()) if name in values}

    def forget_from(self, first: int) -> None:
        """A launch starts at this step."""
        self.steps = {step: values for step, values in self.steps.items() if step < first}
        self.syncs = {step: sync for step, sync in self.syncs.items() if step < first}


def record_files(path: Path) -> list[Path]:
    """Returns the record files of a run's folder, or of a folder in it."""
    if not path.is_dir():
        return [path] if path.suffix == SUFFIX else []
    patterns = (f"*{SUFFIX}", f"{FOLDER}/*{SUFFIX}", f"*/{FOLDER}/*{SUFFIX}")
    return [file for pattern in patterns for file in path.glob(pattern) if not file.name.startswith(".")]


def read_record(files: Iterable[Path], notes: list[str]) -> Record:
    """A line that is torn or damaged costs that line, and is counted in `notes`."""
    record = Record()
    by_name = {path.name: path for path in files}  # a copy counts once
    for _, path in sorted(by_name.items()):
        try:
            _add_launch(record, _entries(path, notes))
        except OSError as error:
            raise TimError(f"cannot read {path}: {error.strerror or error}") from None
    return record


def _entries(path: Path, notes: list[str]) -> list[Entry]:
    entries: list[Entry] = []
    damaged = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LINE_BYTES), ""), 1):
            if not line.strip():
                continue
            try:
                if not entries and (found := _Header.model_validate_json(line).format) != FORMAT:
                    raise TimError(f"{path} is a record in format {found}; this release reads format {FORMAT}")
                entries.append(_ENTRY.validate_json(line))
            except ValidationError:
                damaged.append(number)
    if damaged:
        notes.append(f"{path}: {len(damaged)} lines are torn or damaged, from line {damaged[0]}, and were left out.")
    return entries


def _add_launch(record: Record, entries: list[Entry]) -> None:
    record.launches += bool(entries)
    if steps := [entry.step for entry in entries if isinstance(entry, StepValues)]:
        record.forget_from(min(steps))
        for incident in record.incidents:  # this launch has its own, if they go on
            if incident.state == "open":
                incident.state = "passed"
    incidents: dict[int, Incident] = {}
    for entry in entries:
        if isinstance(entry, Settings):
            record.settings = entry
        elif isinstance(entry, StepValues):
            record.steps.setdefault(entry.step, {}).update(entry.values)
        elif isinstance(entry, Sync):
            record.syncs[entry.step] = entry
        elif isinstance(entry, Checkpoint):
            record.checkpoints[entry.step] = entry.sound
        else:
            if entry.number in incidents:
                known = incidents[entry.number].finding
            else:
                known = _LOST_FINDING
            finding = entry.finding or known
            incidents[entry.number] = Incident(finding, entry.first_step, entry.last_step, entry.state)
    record.incidents += incidents.values()
