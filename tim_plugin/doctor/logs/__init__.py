"""Reads the metrics that veRL logged, from one file or from a folder that holds a run's."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tim_plugin.data.findings import Incident
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.curves import Curve, Curves
from tim_plugin.doctor.logs import console, events, file_logger, files, launches, metrics, names, wandb_csv
from tim_plugin.doctor.logs.files import LogFormat
from tim_plugin.doctor.logs.log_file import MAX_BYTES, LogFile
from tim_plugin.errors import TimError

__all__ = ["NoLogError", "NoMetricsError", "RunLog", "is_log", "read_log"]

_FOLDERS_SHOWN = 5
_CONSOLE_LINE = "`step:1 - name:value`"
_JSON_LINE = '`{"step": 1, "data": {...}}`'


class NoLogError(TimError):
    """A file or a folder logs no step."""


class NoMetricsError(TimError):
    """It logs steps, but none with a metric that is read."""


@dataclass
class RunLog:
    """`replaced` has the step of a resume, and the reward of the launch that it replaced."""

    paths: list[Path]
    format: str
    curves: Curves
    incidents: list[Incident]
    checkpoints: Checkpoints
    replaced: list[tuple[int, Curve]]
    has_plugin: bool
    notes: list[str]


def is_log(path: Path) -> bool:
    """Returns whether this is a file that may be one."""
    try:
        return files.identify(path, is_named=True) is not None
    except OSError as error:
        raise TimError(f"cannot read {path}: {error.strerror or error}") from None


def read_log(path: Path, run: str | None = None) -> RunLog:
    """`run` chooses among the runs of a W&B chart."""
    notes: list[str] = []
    by_format = _read_files(path, run, notes)
    every = [log for logs in by_format.values() for log in logs]
    for log in every:
        log.drop_superseded()
    usable = {kind: [log for log in by_format[kind] if names.CURVES & log.columns.keys()] for kind in LogFormat}
    if not any(usable.values()):
        raise _why_unusable(path, every, notes)
    joins = {
        kind: launches.join(launches.in_order(logs), has_all_metrics=kind is not LogFormat.CSV)
        for kind, logs in usable.items()
        if logs
    }
    kind = max(joins, key=lambda kind: _completeness(joins[kind]))
    joined = joins[kind]
    # A chart's export may hold only the guard's metrics or the times of saving.
    logs = launches.in_order([log for log in by_format[kind] if log.steps])
    if len(logs) > len(usable[kind]):
        joined = launches.join(logs, has_all_metrics=kind is not LogFormat.CSV)
    _require_one_run(path, logs, joined)
    notes += [note for log in by_format[kind] for note in log.notes]
    if others := [other.value for other in joins if other is not kind]:
        notes.append(f"Logs with no further data were skipped: {', '.join(others)}.")
    curves = metrics.pick_curves(joined.curves, sorted(joined.restarts), any(log.is_bypass for log in every))
    return RunLog(
        list(dict.fromkeys(log.path for log in logs)),
        kind.value,
        curves,
        metrics.find_incidents(joined.curves),
        _find_checkpoints(path, every, joined),
        list(joined.replaced),
        any(name.startswith("tim/") for name in joined.curves),
        notes,
    )


def _read_files(path: Path, run: str | None, notes: list[str]) -> dict[LogFormat, list[LogFile]]:
    by_format: dict[LogFormat, list[LogFile]] = defaultdict(list)
    is_folder = path.is_dir()
    for file in files.walk(path) if is_folder else [path]:
        try:
            if kind := files.identify(file, is_named=not is_folder):
                by_format[kind] += _read_file(file, kind, run)
        except OSError as error:
            if not is_folder:
                raise TimError(f"cannot read {file}: {error.strerror or error}") from None
            notes.append(f"{file} cannot be read ({error.strerror or error}), and was left out.")
    return by_format


def _read_file(path: Path, kind: LogFormat, run: str | None) -> list[LogFile]:
    if path.stat().st_size > MAX_BYTES:
        raise TimError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the most that is read as a log. Pass a part")
    if kind is LogFormat.CSV:
        return wandb_csv.read(path, run)
    readers = {
        LogFormat.FILE_LOGGER: file_logger.read,
        LogFormat.TENSORBOARD: events.read,
        LogFormat.CONSOLE: console.read,
    }
    return [readers[kind](path)]


def _why_unusable(path: Path, logs: list[LogFile], notes: list[str]) -> TimError:
    if not any(log.has_steps for log in logs):
        return NoLogError(f"{path} has no line like {_CONSOLE_LINE} or {_JSON_LINE}, as veRL logs each step")
    wanted = ", ".join(aliases[0] for aliases in (names.REWARD, names.ENTROPY, names.LENGTH, names.GRAD_NORM))
    damage = [*notes, *(note for log in logs for note in log.notes)][:1]
    return NoMetricsError(" ".join([f"{path} logs no training step with {wanted} or a mismatch metric.", *damage]))


def _completeness(joined: launches.Joined) -> int:
    return sum(len(curve) for name, curve in joined.curves.items() if name in names.CURVES)


def _require_one_run(path: Path, logs: list[LogFile], joined: launches.Joined) -> None:
    first_step = min(log.steps[0] for log in logs)
    folders = sorted({str(log.path.parent) for log in logs if log.steps[0] == first_step})
    if len(folders) > 1 and first_step in joined.restarts:
        shown = ", ".join(folders[:_FOLDERS_SHOWN])
        raise TimError(f"{path} holds {len(folders)} runs that each start at step {first_step}. Pass one: {shown}")


def _find_checkpoints(path: Path, logs: list[LogFile], joined: launches.Joined) -> Checkpoints:
    """Finds the checkpoints on this machine, where the log says or beside it, or else those that it says were saved."""
    named = next((log.checkpoint_folder for log in reversed(logs) if log.checkpoint_folder), None)
    beside = path if path.is_dir() else path.parent
    places = [named, beside / named] if named else []
    for folder in [*places, beside, beside / "checkpoints"]:
        if found := Checkpoints.find(folder):
            return found
    timed = metrics.merged(joined.curves, names.SAVE_TIME)
    saved = {step for log in logs for step in log.saved}
    return Checkpoints(sorted(saved.union(timed.steps[timed.values > 0].tolist())), named)
