"""The open sessions, their limits, and their end."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field

from tim_plugin.errors import TimError
from tim_plugin.log import logger
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.journal import Journal
from tim_plugin.proxy.limits import Limits
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.store import Store
from tim_plugin.proxy.turns import Turn

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}")
# A reply may be lost on its way, so a DELETE can be repeated: for this long, and for this many of the latest.
_REPEAT_SECONDS, _REPEATABLE = 60.0, 64


@dataclass
class _Entry:
    session: Session
    journal: Journal | None = None
    users: int = 0
    used: float = field(default_factory=time.monotonic)
    ending: asyncio.Lock = field(default_factory=asyncio.Lock)


class Sessions:
    """`start` makes the session for a new name. Without it, only those given to `held` exist."""

    def __init__(self, start: Callable[[], Session] | None, limits: Limits, store: Store | None = None) -> None:
        self._start, self.limits, self._store = start, limits, store
        self._entries: dict[str, _Entry] = {}
        self._ended: dict[str, tuple[float, list[Turn]]] = {}

    def recover(self) -> int:
        """Goes on with the sessions that an earlier proxy left open, and says how many there are."""
        store = self._store
        if not store or not self._start:
            return 0
        try:
            for journal, turns, idle in store.recover():
                name = journal.header.session
                if is_foreign := journal.header.model != store.model or name in self._entries:
                    logger.warning(f"Session {name} was left open by another model or proxy. It is saved, and ended.")
                if is_foreign or idle > self.limits.idle_seconds:
                    store.save(journal, turns)
                    journal.path.unlink()
                    continue
                session = self._start()
                session.history.started = journal.header.started
                session.add(turns)
                self._open(name, session, journal)
        except OSError as error:
            raise TimError(f"the open sessions in --capture {store.folder} cannot be taken over: {error}") from None
        return len(self._entries)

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
                raise ApiError(429, message, "too_many_sessions", may_pass=True)
            session = self._start()
            self._open(name, session, self._store.start(name, session.history.started) if self._store else None)
        session, entry = self.get(name), self._entries[name]
        entry.users += 1
        try:
            yield session
        finally:
            entry.users, entry.used = entry.users - 1, time.monotonic()
            if not entry.users and not session.turns:
                self._entries.pop(name, None)

    @asynccontextmanager
    async def ending(self, name: str) -> AsyncIterator[list[Turn]]:
        """The session's turns, once its capture is written. It is forgotten only if the block ends with no error."""
        if entry := self._entries.get(name):
            async with entry.ending:
                if self._entries.get(name) is entry:
                    turns = await self._save_idle(name, entry)
                    yield turns
                    # With a request that came meanwhile it stays, and its capture is written again later.
                    if not entry.users and entry.session.turns == turns:
                        self._forget(name, entry)
                    return
        if name not in self._ended:
            self.get(name)
        yield self._ended[name][1]

    async def expire(self) -> None:
        """Ends idle sessions, for as long as it runs."""
        while True:
            await asyncio.sleep(min(self.limits.idle_seconds / 4, _REPEAT_SECONDS / 4))
            now = time.monotonic()
            self._ended = {name: ended for name, ended in self._ended.items() if now - ended[0] < _REPEAT_SECONDS}
            for name, entry in list(self._entries.items()):
                if time.monotonic() - entry.used > self.limits.idle_seconds:
                    with suppress(ApiError):
                        async with self.ending(name):
                            if not self._store:
                                logger.warning(f"Session {name} was idle and is gone. --capture would have saved it.")

    def close(self) -> None:
        """Writes the capture of each open session. Their journals stay, for the next proxy to go on with."""
        if self._store:
            for entry in self._entries.values():
                with suppress(ApiError):
                    self._save(entry, entry.session.turns)
            self._store.close()
        elif self._start and self._entries:
            logger.warning(f"{len(self._entries)} open sessions are gone. --capture would have saved them.")

    def _open(self, name: str, session: Session, journal: Journal | None) -> None:
        def write(turns: Sequence[Turn]) -> None:
            assert journal
            try:
                journal.append(turns)
            except OSError as error:
                logger.warning(f"A turn of session {name} was not written to {journal.path}: {error.strerror}.")
                raise ApiError(507, f"The turn was not written: {error.strerror}. Earlier ones are kept.") from None

        session.write = write if journal else session.write
        self._entries[name] = _Entry(session, journal)
        self._ended.pop(name, None)

    async def _save_idle(self, name: str, entry: _Entry) -> list[Turn]:
        turns = list(entry.session.turns)
        if not entry.users and self._store:
            await asyncio.to_thread(self._save, entry, turns)
        if entry.users or entry.session.turns != turns:
            raise ApiError(409, "The session has a request in progress.", "session_busy", may_pass=True)
        return turns

    def _save(self, entry: _Entry, turns: list[Turn]) -> None:
        assert self._store and entry.journal
        try:
            if turns:
                self._store.save(entry.journal, turns)
        except OSError as error:
            name = entry.journal.header.session
            logger.warning(f"Session {name} was not written to {self._store.folder}: {error.strerror}.")
            raise ApiError(507, f"The capture was not written: {error.strerror}. The session is kept.") from None

    def _forget(self, name: str, entry: _Entry) -> None:
        del self._entries[name]
        self._ended[name] = (time.monotonic(), entry.session.turns)
        if len(self._ended) > _REPEATABLE:
            del self._ended[next(iter(self._ended))]
        if entry.journal:
            with suppress(OSError):  # the next proxy would only write the same capture again
                entry.journal.path.unlink()
