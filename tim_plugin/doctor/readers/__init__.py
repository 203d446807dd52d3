"""Reads captures and other frameworks' dumps, recognised by their content, one row at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from tim_plugin.doctor.readers import dumps, folders, json_lines, pickles, ranks, turns
from tim_plugin.doctor.readers.errors import NoRowsError
from tim_plugin.doctor.readers.json_lines import Entry
from tim_plugin.doctor.rows import Array, Row, parse_row
from tim_plugin.errors import TimError

__all__ = ["NoRowsError", "read_rows", "with_neighbours"]


# These bound the memory.
_UNPACKED_NEIGHBOURS = 7
_PACK_ROWS = 256
_OPEN_PACKS = 4096

_MOST_REASONS = 3
# Of one file's images, so many characters are held for the later rows that repeat them.
_IMAGE_TEXT = 1 << 29


def read_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    """Yields the rows of a file or folder that have a sampled token. What may have been lost is added to `notes`.

    A folder with no such row raises `NoRowsError`.
    """
    try:
        if path.is_dir():
            yield from _read_folder(path, notes)
        else:
            yield from _rows(_read_file(path, notes))
    except OSError as error:
        raise TimError(f"cannot read {error.filename or path}: {error.strerror or error}") from None


def _read_folder(folder: Path, notes: list[str]) -> Iterator[Row]:
    earlier_notes = len(notes)
    listing = folders.list_folder(folder, notes)
    has_rows = False
    # The guard's captures repeat rows of the others, and are no fair sample.
    for sources in (listing.sources, listing.anomalies):
        for source in sources:
            if source.is_by_rank:
                entries = ranks.read(source.files, notes)
            else:
                entries = _read_file(source.files[0], notes)
            try:
                for row in _rows(entries):
                    has_rows = True
                    yield row
            except NoRowsError as error:
                notes.append(f"{error}. It was left out.")
        if has_rows:
            return
    reasons = notes[earlier_notes:][:_MOST_REASONS] or [listing.why_empty()]
    raise NoRowsError(f"{folder} holds no capture, and no trajectory was read. {' '.join(reasons)}")


def _read_file(path: Path, notes: list[str]) -> Iterator[Entry]:
    with path.open("rb") as file:
        if pickles.is_pickle(file):
            yield from dumps.read(path, file)
        else:
            yield from json_lines.read(path, file, notes)


def _rows(entries: Iterable[Entry]) -> Iterator[Row]:
    rows = (parse_row(*part) for entry in entries for part in turns.by_settings(entry))
    return with_neighbours(row for row in _with_images(rows) if row.mask.any())


def _with_images(rows: Iterable[Row]) -> Iterator[Row]:
    files: dict[str, str] = {}
    size = 0
    for row in rows:
        for digest, file in (row.image_data or {}).items():
            size += len(file) - len(files.get(digest, ""))
            files[digest] = file
        row.image_data = None
        if all(digest in files for digest in row.images):
            row.image_files = tuple(files[digest] for digest in row.images)
        while size > _IMAGE_TEXT:
            size -= len(files.pop(next(iter(files))))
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
