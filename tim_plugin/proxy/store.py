"""The capture folder: a capture file for each session that has ended, and a journal for each that has not."""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from tim_plugin.data.capture import write_capture
from tim_plugin.errors import TimError
from tim_plugin.log import logger
from tim_plugin.proxy.journal import Header, Journal, read_journal
from tim_plugin.proxy.turns import Turn, records

_SUFFIX = ".turns"


class Store:
    """Each proxy has a folder of journals under `open/`, which it holds locked for as long as it lives."""

    def __init__(self, folder: Path, model: str) -> None:
        self.folder, self.model = folder, model
        self._own = folder / "open" / secrets.token_hex(4)
        try:
            # It is locked before it has a name under which another proxy would take it over.
            (hidden := self._own.with_name(f".{self._own.name}")).mkdir(parents=True)
            self._lock = _lock(hidden)
            hidden.rename(self._own)
        except OSError as error:
            raise TimError(f"cannot write to --capture {folder}: {error.strerror}") from None

    def start(self, name: str, started: datetime) -> Journal:
        # An ID may be used again, so it does not name a file alone.
        stem = f"session-{name}-{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(3)}"
        return Journal(self._own / f"{stem}{_SUFFIX}", Header(session=name, model=self.model, started=started))

    def save(self, journal: Journal, turns: Sequence[Turn]) -> None:
        """Writes the session's capture file, over any earlier one. Raises OSError."""
        write_capture(self.folder / f"{journal.path.stem}.jsonl", records(turns, journal.header.session))

    def recover(self) -> Iterator[tuple[Journal, list[Turn], float]]:
        """Takes over the journals of proxies that are gone: the newest first, each with its seconds of idleness."""
        for folder in self._own.parent.glob("[!.]*/"):
            with suppress(BlockingIOError, FileNotFoundError):
                lock = _lock(folder)
                for path in folder.glob(f"*{_SUFFIX}"):
                    path.rename(self._own / path.name)
                _remove(folder, lock)
        for path in sorted(self._own.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True):
            (journal, turns, problem), age = read_journal(path), time.time() - os.path.getmtime(path)
            if problem:
                kept = shutil.copy(path, self.folder / f"{path.name}.damaged")
                logger.warning(f"{kept} cannot be read from {problem}. The {len(turns)} turns before that are kept.")
            if journal and turns:
                if journal.size < os.path.getsize(path):
                    os.truncate(path, journal.size)
                yield journal, turns, age
            else:
                path.unlink()

    def close(self) -> None:
        _remove(self._own, self._lock)


def _lock(folder: Path) -> int:
    """Raises BlockingIOError if a living process holds it."""
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock


def _remove(folder: Path, lock: int) -> None:
    """Unless journals are left in it."""
    with suppress(OSError):
        (folder / "lock").unlink()
        folder.rmdir()
        folder.parent.rmdir()
    os.close(lock)
