"""The open sessions, their limits, and their capture files."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tim_plugin.data.capture import write_capture
from tim_plugin.log import logger
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.limits import Limits
from tim_plugin.proxy.session import Session

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}")


@dataclass
class _Entry:
    session: Session
    users: int = 0
    used: float = field(default_factory=time.monotonic)


class Sessions:
    """`start` makes the session for a new name. Without it, only those given to `held` exist."""

    def __init__(self, start: Callable[[], Session] | None, limits: Limits, capture: Path | None = None) -> None:
        self._start, self.limits, self._capture = start, limits, capture
        self._entries: dict[str, _Entry] = {}

    def get(self, name: str) -> Session:
        if (entry := self._entries.get(name)) is None:
            message = f"There is no such session. One ends after {self.limits.idle_seconds:g} s without a request."
            raise ApiError(404, message, "session_not_found")
        entry.used = time.monotonic()
        return entry.session

    @contextmanager
    def held(self, name: str, session: Session) -> Iterator[None]:
        self._entries[name] = _Entry(session, users=1)
        try:
            yield
        finally:
            del self._entries[name]

    @contextmanager
    def use(self, name: str) -> Iterator[Session]:
        """The session of that name, started if it is new, and kept from ending meanwhile."""
        if self._start and name not in self._entries:
            if not _NAME.fullmatch(name):
                raise ApiError(400, "A session's ID is 1 to 128 letters, digits and _ . : - signs.", "invalid_session")
            if len(self._entries) >= self.limits.sessions:
                message = f"{self.limits.sessions} sessions are open. DELETE finished ones, or raise --max-sessions."
                raise ApiError(429, message, "too_many_sessions")
            self._entries[name] = _Entry(self._start())
        session, entry = self.get(name), self._entries[name]
        entry.users += 1
        try:
            yield session
        finally:
            entry.users, entry.used = entry.users - 1, time.monotonic()
            if not entry.users and not session.turns:
                self._entries.pop(name, None)

    async def end(self, name: str) -> Session:
        """Write the session's capture and forget it. If that fails, it stays."""
        session, entry = self.get(name), self._entries[name]
        if entry.users:
            raise ApiError(409, "The session has a request in progress.", "session_busy")
        turns = len(session.turns)
        with self.use(name):
            await self._write(name, session)
        if entry.users or len(session.turns) != turns:
            raise ApiError(409, "The session got another request while it was ending.", "session_busy")
        del self._entries[name]
        return session

    async def expire(self) -> None:
        """Ends idle sessions, for as long as it runs."""
        while True:
            await asyncio.sleep(min(self.limits.idle_seconds / 4, 60))
            for name, entry in list(self._entries.items()):
                if time.monotonic() - entry.used > self.limits.idle_seconds:
                    with suppress(ApiError):
                        await self.end(name)
                        if not self._capture:
                            logger.warning(
                                f"Session {name} was idle and is gone. --capture FOLDER would have saved it."
                            )

    async def close(self) -> None:
        for name, entry in list(self._entries.items()):
            with suppress(ApiError):
                await self._write(name, entry.session)

    async def _write(self, name: str, session: Session) -> None:
        if not self._capture or not session.turns:
            return
        # An ID may be used again, so it does not name a file alone.
        path = self._capture / f"session-{name}-{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(3)}.jsonl"
        try:
            await asyncio.to_thread(lambda: write_capture(path, session.records(name)))
        except OSError as error:
            logger.warning(f"Session {name} was not written to {self._capture}: {error.strerror}.")
            raise ApiError(507, f"The capture was not written: {error.strerror}. The session is kept.") from None
