"""The capture folder: a capture file for each session, and a journal for each that has not been ended."""

import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from tim_plugin.data.capture import write_capture
from tim_plugin.errors import TimError
from tim_plugin.log import logger
from tim_plugin.proxy.journal import PRIVATE, Header, Journal, read_journal
from tim_plugin.proxy.turns import Turn, records

_PREFIX = "session-"
_SUFFIX = ".turns"


class Store:
    """Each proxy keeps the journals of its active sessions in a folder under `open/`, locked for as long as it lives.

    Those of sessions that no proxy has in memory lie in `idle/`. A proxy claims one by moving it to its own folder.
    `is_default` tells that the user did not choose the folder, so that it holds the sessions of unrelated jobs too.
    """

    def __init__(self, folder: Path, model: str, is_default: bool = False) -> None:
        self.folder = folder
        self.model = model
        self.is_default = is_default
        self._idle = folder / "idle"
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
        stem = f"{_PREFIX}{name}-{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(3)}"
        return Journal(self._own / f"{stem}{_SUFFIX}", Header(session=name, model=self.model, started=started))

    def capture_of(self, journal_path: Path) -> Path:
        return self.folder / f"{journal_path.stem}.jsonl"

    def save(self, journal: Journal, turns: Sequence[Turn]) -> None:
        """Writes the session's capture file, over any earlier one. Raises OSError."""
        mode = PRIVATE if self.is_default else 0o666
        write_capture(self.capture_of(journal.path), records(turns, journal.header.session), mode)

    def release(self, journal: Journal) -> None:
        """Moves the journal of a saved session to `idle/`. Raises OSError."""
        self._idle.mkdir(exist_ok=True)
        journal.path = journal.path.rename(self._idle / journal.path.name)

    def claim(self, journal: Journal) -> None:
        """Raises FileNotFoundError if another proxy was first."""
        journal.path = journal.path.rename(self._own / journal.path.name)

    def recover(self) -> dict[str, list[Path]]:
        """Saves the sessions of proxies that are gone. Returns the journals in `idle/` for each ID, newest first."""
        for folder in self._own.parent.glob("[!.]*/"):
            with suppress(BlockingIOError, FileNotFoundError, PermissionError):
                lock = _lock(folder)
                for path in folder.glob(f"*{_SUFFIX}"):
                    path.rename(self._own / path.name)
                _remove(folder, lock)
        for path in list(self._own.glob(f"*{_SUFFIX}")):
            self._take_over(path)
        journals: dict[str, list[Path]] = {}
        for path in sorted(self._idle.glob(f"*{_SUFFIX}"), key=idle_seconds):
            journals.setdefault(_session_name(path), []).append(path)
        return journals

    def close(self) -> None:
        with suppress(OSError):  # unless it holds journals
            self._idle.rmdir()
        _remove(self._own, self._lock)

    def _take_over(self, path: Path) -> None:
        path.chmod(PRIVATE)
        found = path.stat()
        journal, turns, problem = read_journal(path)
        if problem:
            kept = shutil.copy(path, self.folder / f"{path.name}.damaged")
            logger.warning(f"{kept} cannot be read from {problem}. The {len(turns)} turns before that are kept.")
        if not journal or not turns:
            path.unlink()
            return
        journal.repair()
        os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))  # which tells how long it has been idle
        if _session_name(path) != journal.header.session:  # it was renamed by hand
            journal.path = path.rename(self.start(journal.header.session, journal.header.started).path)
        self.save(journal, turns)
        self.release(journal)


def default_folder() -> Path:
    """Returns a folder that only this user can enter, in the user's state folder if that can be written to."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    folder = state / "tim-plugin" / "sessions"
    with suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    try:
        temporary = Path(tempfile.mkdtemp(prefix="tim-sessions-"))
    except OSError:
        raise TimError(f"cannot write to {folder}. Pass --capture FOLDER, or --no-capture") from None
    logger.warning(f"{folder} cannot be written to. A later proxy finds these sessions with --capture {temporary}.")
    return temporary


def idle_seconds(path: Path) -> float:
    """Returns the seconds since a journal's last turn. 0 if it is gone."""
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _session_name(path: Path) -> str:
    return path.stem.removeprefix(_PREFIX).rsplit("-", 2)[0]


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
    """It stays if journals are left in it."""
    with suppress(OSError):
        (folder / "lock").unlink()
        folder.rmdir()
        folder.parent.rmdir()
    os.close(lock)
