"""Reads captures and other frameworks' dumps, recognised by their content, one row at a time."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.doctor.readers import dumps, json_lines
from tim_plugin.doctor.rows import Array, Row, parse_row
from tim_plugin.errors import TimError

_SUFFIXES = (".jsonl", ".ndjson", ".gz", ".pt", ".bin", ".pkl", ".dp")
_UNPACKED_NEIGHBOURS, _PACK_ROWS, _OPEN_PACKS = 7, 256, 4096  # these bound the memory


def read_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    """The rows of a file or folder that have a sampled token. What was passed over is added to `notes`."""
    try:
        for file in _files(path):
            yield from with_neighbours(_read_file(file, notes))
    except OSError as error:
        raise TimError(f"cannot read {error.filename or path}: {error.strerror or error}") from None


def read_diagnoses(path: Path) -> list[LiveDiagnosis]:
    """The live diagnoses in a folder, whose rows `read_rows` passes over."""
    files = sorted(path.rglob("diagnosis-*.jsonl*")) if path.is_dir() else []
    return [row.diagnosis for file in files for row in read_rows(file, []) if row.diagnosis]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [file for file in sorted(path.rglob("*")) if file.suffix.lower() in _SUFFIXES and file.is_file()]
    files = [file for file in found if not file.name.startswith(".")]
    # The guard's captures repeat rows of the others, and are no fair sample.
    files = [file for file in files if "anomalies" not in file.relative_to(path).parts] or files
    if not files:
        raise TimError(f"{path} holds no capture: no file in it ends in {', '.join(_SUFFIXES)}")
    return files


def _read_file(path: Path, notes: list[str]) -> Iterator[Row]:
    with path.open("rb") as file:
        is_binary = file.peek(2).startswith((b"PK", b"\x80"))
        for record, where, names in dumps.read(path, file) if is_binary else json_lines.read(path, file, notes):
            row = parse_row(record, where, names)
            if row.mask.any():
                yield row


def with_neighbours(rows: Iterator[Row]) -> Iterator[Row]:
    recent: deque[Array] = deque(maxlen=_UNPACKED_NEIGHBOURS)
    packs: dict[tuple[int | None, str], tuple[Array, ...]] = {}
    for row in rows:
        if row.pack is None:
            row.neighbours = tuple(recent)
            recent.append(row.token_ids)
        else:
            row.neighbours = packs.pop((row.step, row.pack), ())
            packs[row.step, row.pack] = (*row.neighbours, row.token_ids)[-_PACK_ROWS:]
            if len(packs) > _OPEN_PACKS:
                del packs[next(iter(packs))]
        yield row
