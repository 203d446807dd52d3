"""The JSON Lines of veRL's file logger: `{"step": N, "data": {NAME: VALUE}}`."""

import math
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tim_plugin.doctor.logs import names, text
from tim_plugin.doctor.logs.log_file import LogFile, is_step
from tim_plugin.doctor.readers.json_lines import PADDING
from tim_plugin.errors import TimError


def is_entry(line: str) -> bool:
    return _entry(line) is not None


def read(path: Path) -> LogFile:
    log = LogFile(path)
    damaged = 0
    first_damaged = 0
    for number, line in enumerate(text.lines(log), 1):
        if entry := _entry(line):
            step, data = entry
            log.has_steps = True
            found = [name for name in names.ALL if name in data]
            if found:
                log.add(step, [(name, _number(data[name], name, path, number)) for name in found])
        elif line.strip(PADDING):
            damaged += 1
            first_damaged = first_damaged or number
    log.note_damage(damaged, "lines", f"line {first_damaged}")
    return log


def _entry(line: str) -> tuple[int, dict[str, Any]] | None:
    try:
        entry = from_json(line.strip(PADDING), allow_inf_nan=True)
    except ValueError:
        return None
    if not isinstance(entry, dict):
        return None
    step = entry.get("step")
    data = entry.get("data")
    if isinstance(step, int | float) and is_step(step) and isinstance(data, dict):
        return int(step), data
    return None


def _number(value: Any, name: str, path: Path, line: int) -> float:
    if value is None:  # how veRL writes NaN and infinity
        return math.inf
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise TimError(f"{path}, line {line}: {name} is {value!r:.60}; expected a number") from None
