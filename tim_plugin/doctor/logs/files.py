"""Finds the logs in a folder, and tells each one's format from its start."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from enum import Enum
from io import BufferedReader
from pathlib import Path

from tim_plugin.data.record import SUFFIX
from tim_plugin.doctor.logs import console, events, file_logger, wandb_csv
from tim_plugin.doctor.readers import json_lines, pickles
from tim_plugin.errors import TimError

MAX_FILES = 100_000
_HEAD = 1 << 18
_CAPTURE_KEY = re.compile(r'"(token_ids|input)"\s*:')
# A console log may print anything before its first step. Slurm, PBS and nohup give it such a name.
_CONSOLE_NAME = re.compile(r".*\.(log|out|err|txt|stdout|o[0-9]+)(\.[0-9]+)?(\.gz)?", re.IGNORECASE | re.DOTALL)


class LogFormat(Enum):
    """Of equally complete logs of one run, the earlier format is read."""

    FILE_LOGGER = "the file logger's JSON Lines"
    TENSORBOARD = "TensorBoard events"
    CSV = "CSV"
    CONSOLE = "console log"


def identify(path: Path, is_named: bool) -> LogFormat | None:
    """None means a capture, a dump or the like. Any other text may be a console log, if it `is_named` by the user."""
    if path.suffix == SUFFIX or not path.is_file():  # a pipe can be read only once
        return None
    with path.open("rb") as file:
        if events.is_event_file(file.peek(64)):
            return LogFormat.TENSORBOARD
        if pickles.is_pickle(file):
            return None
        head = _head(file)
    lines = head.split("\n")
    starts_as_json = head.lstrip(json_lines.PADDING).startswith(("{", "["))
    if starts_as_json and _CAPTURE_KEY.search(head) and not console.STEP.search(head):
        return None
    if any(map(file_logger.is_entry, lines[:5])):
        return LogFormat.FILE_LOGGER
    if wandb_csv.find_header(lines):
        return LogFormat.CSV
    if is_named or _CONSOLE_NAME.fullmatch(path.name) or (console.STEP.search(head) and not starts_as_json):
        return LogFormat.CONSOLE
    return None


def _head(file: BufferedReader) -> str:
    head = ""
    try:
        text = json_lines.as_text(file)
        while len(head) < _HEAD and (line := text.readline(_HEAD)):
            head += line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        pass  # the reader says so
    return head


def walk(folder: Path) -> Iterator[Path]:
    """Hidden files and checkpoints are passed over."""
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "global_step_")))
        count += len(names)
        if count > MAX_FILES:
            raise TimError(f"{folder} holds more than {MAX_FILES:,} files. Pass the log itself")
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
