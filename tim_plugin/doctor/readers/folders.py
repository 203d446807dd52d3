"""Finds the captures and dumps in a folder that holds checkpoints and logs too, from the start of each file.

A file that is plainly something else is passed over in silence. One that could be a damaged capture gets a note.
"""

import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from pydantic_core import from_json

from tim_plugin.data.capture_budget import ANOMALIES
from tim_plugin.doctor.readers import json_lines, pickles

SUFFIXES = (".jsonl", ".ndjson", ".gz", ".pt", ".bin", ".pkl", ".dp")
# The names that the plugin, NeMo-RL and veRL give to files of rows. Whatever these hold, they are read.
_KNOWN_NAME = re.compile(r"([\w-]+-\d{7,}-\d{8}T\d{6}-\w+|train_data_step\d+)\.jsonl(\.gz)?|tq_batch\.pt")
_LOG_PROBS = re.compile(r'"(rollout_log_probs|generation_logprobs)"\s*:\s*\[')
_TOKEN_IDS = re.compile(r'"token_ids"\s*:')
# Of a text file, so many characters are looked at, and then the rest of the last line up to the second limit.
_HEAD = 1 << 16
_HEAD_LINE = 1 << 24
_MOST_NOTES = 5


class _Kind(Enum):
    ROWS = auto()
    ONE_RANK = auto()
    TEXT_ROLLOUTS = auto()
    OTHER = auto()


class _Doubtful(Exception):
    """A file is neither a capture nor plainly something else. The message says what is wrong with it."""


@dataclass
class CaptureSource:
    """One file, or the files that the ranks of slime or Miles wrote for one step."""

    files: list[Path]
    is_by_rank: bool = False


@dataclass
class Listing:
    """`anomalies` are the guard's files, and `sources` all others that hold rows."""

    sources: list[CaptureSource] = field(default_factory=list)
    anomalies: list[CaptureSource] = field(default_factory=list)
    passed_over: int = 0
    has_text_rollouts: bool = False

    def why_empty(self) -> str:
        if self.has_text_rollouts:
            return f"{json_lines.TEXT_ONLY}."
        if self.sources or self.anomalies:
            return "Its files have no sampled token."
        if self.passed_over:
            return "It has only checkpoints, logs or the like. A run writes captures with ++tim.capture.dir=FOLDER."
        return f"A capture's name ends in one of {', '.join(SUFFIXES)}."


def list_folder(folder: Path, notes: list[str]) -> Listing:
    listing = Listing()
    doubts: list[str] = []
    steps: dict[tuple[Path, str, object], CaptureSource] = {}
    for path in sorted(_candidates(folder, doubts)):
        try:
            kind, step = _identify(path)
        except _Doubtful as problem:
            doubts.append(f"{path} {problem}, and was left out.")
            continue
        if ANOMALIES in path.relative_to(folder).parts:
            sources = listing.anomalies
        else:
            sources = listing.sources
        if kind is _Kind.ROWS:
            sources.append(CaptureSource([path]))
        elif kind is _Kind.ONE_RANK:
            # Two runs are told apart by their folders, or by the words in their files' names.
            key = path.parent, re.sub(r"\d+", "", path.name), step
            if key not in steps:
                steps[key] = CaptureSource([], is_by_rank=True)
                sources.append(steps[key])
            steps[key].files.append(path)
        else:
            listing.passed_over += 1
            listing.has_text_rollouts |= kind is _Kind.TEXT_ROLLOUTS
    notes.extend(doubts[:_MOST_NOTES])
    if len(doubts) > _MOST_NOTES:
        notes.append(f"Of such files in {folder}, {len(doubts) - _MOST_NOTES} more were left out.")
    return listing


def _candidates(folder: Path, doubts: list[str]) -> Iterator[Path]:
    def unlisted(error: OSError) -> None:
        doubts.append(f"{error.filename} cannot be listed ({error.strerror}), and was left out.")

    for parent, _, names in os.walk(folder, onerror=unlisted):
        for name in names:
            path = Path(parent, name)
            if path.suffix.lower() in SUFFIXES and not name.startswith("."):
                yield path


def _identify(path: Path) -> tuple[_Kind, object]:
    """Returns what the file holds, and for one rank's dump its step."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for its writer
            return _Kind.OTHER, None
        if not path.stat().st_size:
            raise _Doubtful("is empty")
        if _KNOWN_NAME.fullmatch(path.name):
            return _Kind.ROWS, None
        with path.open("rb") as file:
            if pickles.is_pickle(file):
                return _identify_pickle(file)
            return _identify_text(file), None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise _Doubtful("has damaged gzip data") from None
    except OSError as error:
        raise _Doubtful(f"cannot be read ({error.strerror or error})") from None


def _identify_pickle(file: io.BufferedReader) -> tuple[_Kind, object]:
    try:
        literals = pickles.first_literals(file)
    except ValueError:
        raise _Doubtful("is damaged, or torch.save and pickle did not write it") from None
    if "rollout_data" in literals:
        after = dict(itertools.pairwise(literals))
        return _Kind.ONE_RANK, after.get("rollout_id")
    if "DataProto" in literals or "tensordict" in literals or {"format_version", "rollout_id"} <= set(literals):
        return _Kind.ROWS, None
    return _Kind.OTHER, None


def _identify_text(file: io.BufferedReader) -> _Kind:
    text = json_lines.as_text(file)
    head = ""
    try:
        while len(head) < _HEAD and (line := text.readline(_HEAD_LINE)):
            head += line
    except EOFError:  # the reader keeps the whole lines of a gzip file that is cut short
        if not head:
            raise
    if _LOG_PROBS.search(head):
        return _Kind.ROWS
    if _TOKEN_IDS.search(head):
        raise _Doubtful("starts with token_ids but no rollout_log_probs")
    first_line = head.strip(json_lines.PADDING).partition("\n")[0]
    try:
        first = from_json(first_line, allow_inf_nan=True)
    except ValueError:
        raise _Doubtful("does not start with a line of JSON") from None
    if json_lines.is_text_rollout(first):
        return _Kind.TEXT_ROLLOUTS
    return _Kind.OTHER
