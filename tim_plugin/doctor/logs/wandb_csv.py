"""A CSV from W&B: a chart's export, whose columns are `RUN - NAME`, or a run's history, whose columns are the names."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tim_plugin.doctor.logs import names, text
from tim_plugin.doctor.logs.log_file import MAX_LINE, LogFile, is_step
from tim_plugin.doctor.readers.json_lines import PADDING
from tim_plugin.errors import TimError

_STEP_COLUMNS = ("_step", "step", "training/global_step", "global_step")
_DELIMITERS = ",;\t"
_HEADER_LINES = 20  # a title may come before the header
_RUNS_SHOWN = 10


@dataclass(frozen=True)
class CsvHeader:
    line: int
    delimiter: str
    cells: list[str]


@dataclass(frozen=True)
class _Column:
    index: int
    run: str
    name: str


def find_header(lines: Iterable[str]) -> CsvHeader | None:
    """Returns the first line that has a known metric, or else a step, as one of several cells."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line.strip("\ufeff\n")], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            cells = [cell.strip() for cell in cells]
            has_step = any(cell.lower() in _STEP_COLUMNS for cell in cells)
            if len(cells) > 1 and (_columns(cells) or (has_step and number == 1)):
                return CsvHeader(number, delimiter, cells)
    return None


def read(path: Path, run: str | None) -> list[LogFile]:
    """W&B gives a resumed run the name of the first, so a chart may have several launches side by side."""
    source = LogFile(path, has_steps=True)
    header = find_header(text.lines(LogFile(path)))
    if header is None or not _columns(header.cells):
        return [source]
    step_index = _step_index(header, path)
    launches = _by_launch(_of_run(_columns(header.cells), run, path))
    logs = [source, *(LogFile(path) for _ in launches[1:])]

    def rows() -> Iterable[str]:
        for line in itertools.islice(text.lines(source), header.line, None):
            yield line.replace("\0", "")

    short_lines = []
    old_limit = csv.field_size_limit(MAX_LINE)
    reader = csv.reader(rows(), delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            line = header.line + reader.line_num
            if len(cells) < len(header.cells):
                if "".join(cells).strip(PADDING):
                    short_lines.append(line)
                continue
            if not cells[step_index].strip(PADDING):
                continue
            step = _number(cells, step_index, header, path, line)
            if not is_step(step):
                raise TimError(f"{path}, line {line}: the step is {step:g}; expected a whole number, at least 0")
            for log, columns in zip(logs, launches, strict=True):
                filled = [column for column in columns if cells[column.index].strip()]
                if filled:
                    values = [(column.name, _number(cells, column.index, header, path, line)) for column in filled]
                    log.add(int(step), values)
    except csv.Error as error:
        raise TimError(f"{path}, line {header.line + reader.line_num} is not CSV: {error}") from None
    finally:
        csv.field_size_limit(old_limit)
    source.note_damage(len(short_lines), "lines", f"line {min(short_lines, default=0)}")
    return logs


def _columns(cells: list[str]) -> list[_Column]:
    """A chart's `NAME__MIN` and `NAME__MAX` are no known names, so they are left out."""
    parts = (cell.rpartition(" - ") for cell in cells)
    columns = (_Column(index, run, name.lower()) for index, (run, _, name) in enumerate(parts))
    return [column for column in columns if column.name in names.ALL]


def _step_index(header: CsvHeader, path: Path) -> int:
    cells = [cell.lower() for cell in header.cells]
    for name in _STEP_COLUMNS:
        if name in cells:
            return cells.index(name)
    raise TimError(
        f"{path}, line {header.line} has no column Step or _step, and starts with {header.cells[0]!r:.60}. Export "
        "the chart with Step as its x axis"
    )


def _of_run(columns: list[_Column], run: str | None, path: Path) -> list[_Column]:
    runs = list(dict.fromkeys(column.run for column in columns))
    shown = ", ".join(f"{name!r:.100}" for name in runs[:_RUNS_SHOWN])
    if runs == [""] or (run is None and len(runs) == 1):
        return columns
    if run is None:
        raise TimError(f"{path} holds {len(runs)} runs: {shown}. Choose one with --run NAME")
    if run not in runs:
        raise TimError(f"{path} has no run {run!r}. It holds {shown}")
    return [column for column in columns if column.run == run]


def _by_launch(columns: list[_Column]) -> list[list[_Column]]:
    """The second column of a name belongs to the second launch."""
    launches: dict[int, list[_Column]] = {}
    seen: Counter[str] = Counter()
    for column in columns:
        launches.setdefault(seen[column.name], []).append(column)
        seen[column.name] += 1
    return list(launches.values())


def _number(cells: list[str], index: int, header: CsvHeader, path: Path, line: int) -> float:
    try:
        return float(cells[index])
    except ValueError:
        raise TimError(
            f"{path}, line {line}: {header.cells[index]!r:.100} is {cells[index]!r:.60}; expected a number such as "
            "1234.5, as W&B writes it"
        ) from None
