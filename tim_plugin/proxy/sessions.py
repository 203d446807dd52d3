"""The open sessions, their limits, and their way out of memory and back."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field

from tim_plugin.errors import TimError
from tim_plugin.log import logger
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.idle import EXPIRED, IdleSessions, ReadRequest
from tim_plugin.proxy.journal import Journal
from tim_plugin.proxy.limits import Limits
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.store import Store
from tim_plugin.proxy.turns import Turn

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}")
# A reply may be lost on its way, so a DELETE can be repeated: for this long, and for this many of the latest.
_REPEAT_SECONDS = 60.0
_REPEATABLE = 64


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
        self._start = start
        self.limits = limits
        self._store = store
        self._entries: dict[str, _Entry] = {}
        self._ended: dict[str, tuple[float, list[Turn]]] = {}
        self._idle = IdleSessions(start, store, limits.idle_seconds) if start else None
        self._waking = asyncio.Lock()

    def recover(self) -> int:
        """Saves the sessions that earlier proxies left open, and says how many can go on."""
        if not self._store or not self._idle:
            return 0
        try:
            return self._idle.recover()
        except OSError as error:
            raise TimError(f"the open sessions in {self._store.folder} cannot be taken over: {error}") from None

    async def wake(self, name: str, read: ReadRequest | None = None) -> None:
        """Brings an idle session back into memory. `read` is for a request that asks for a completion."""
        if not self._idle or name not in self._idle or name in self._entries:
            return
        async with self._waking:
            if name not in self._idle or name in self._entries:
                return
            if read:  # records can always be fetched, or a full proxy could not be emptied
                self._require_room()
            if found := await asyncio.to_thread(self._idle.claim, name, read):
                self._idle.discard(name)
                self._open(name, *found)

    def get(self, name: str) -> Session:
        if (entry := self._entries.get(name)) is None:
            raise ApiError(404, "There is no such session.", "session_not_found")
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
        """Yields the session of that name, started if it is new, and kept from ending meanwhile. `wake` it first."""
        if self._start and name not in self._entries:
            if not _NAME.fullmatch(name):
                raise ApiError(400, "A session's ID is 1 to 128 letters, digits and _ . : - signs.", "invalid_session")
            self._require_room()
            session = self._start()
            self._open(name, session, self._store.start(name, session.history.started) if self._store else None)
        session = self.get(name)
        entry = self._entries[name]
        entry.users += 1
        try:
            yield session
        finally:
            entry.users = entry.users - 1
            entry.used = time.monotonic()
            if not entry.users and not session.turns:
                self._entries.pop(name, None)
            elif session.turns and self._idle:
                self._idle.discard(name)  # an earlier proxy's session of that name was another episode

    @asynccontextmanager
    async def ending(self, name: str) -> AsyncIterator[list[Turn]]:
        """Yields the session's turns, once its capture is written.

        It is forgotten only if the block ends with no error.
        """
        while entry := await self._entry_to_end(name):
            async with entry.ending:
                if self._entries.get(name) is entry:  # or else it went idle, or was ended, while this waited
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
        """Takes idle sessions out of memory, for as long as it runs."""
        while True:
            await asyncio.sleep(min(self.limits.idle_seconds / 4, _REPEAT_SECONDS / 4))
            now = time.monotonic()
            self._ended = {name: ended for name, ended in self._ended.items() if now - ended[0] < _REPEAT_SECONDS}
            for name, entry in list(self._entries.items()):
                if time.monotonic() - entry.used > self.limits.idle_seconds:
                    with suppress(ApiError):
                        await self._evict(name, entry)

    def close(self) -> None:
        """Writes the capture of each open session. Their journals stay, for the next proxy to go on with."""
        if self._store:
            for entry in self._entries.values():
                with suppress(ApiError, OSError):
                    self._save(entry, entry.session.turns)
                    # Or the next proxy, which may be another job's, would start by writing them all again.
                    if self._store.is_default and entry.journal:
                        self._store.release(entry.journal)
            self._store.close()
        elif self._start and self._entries:
            logger.warning(f"{len(self._entries)} open sessions are gone. Without --no-capture they would be saved.")

    def _require_room(self) -> None:
        if len(self._entries) >= self.limits.sessions:
            message = f"{self.limits.sessions} sessions are open. DELETE finished ones, or raise --max-sessions."
            raise ApiError(429, message, "too_many_sessions", may_pass=True)

    async def _entry_to_end(self, name: str) -> _Entry | None:
        try:
            await self.wake(name)
        except ApiError as error:
            if self._idle and error.code == EXPIRED:
                self._idle.discard(name)
            raise
        return self._entries.get(name)

    async def _evict(self, name: str, entry: _Entry) -> None:
        assert self._idle
        async with entry.ending:
            if self._entries.get(name) is not entry:
                return
            turns = await self._save_idle(name, entry)
            try:
                self._idle.add(name, entry.journal, len(turns))
            except OSError as error:
                logger.warning(f"Session {name} is idle, but stays in memory: {error}.")
                entry.used = time.monotonic()
                return
            del self._entries[name]
        if not entry.journal:
            logger.warning(f"Session {name} was idle and is gone. Without --no-capture it would have been kept.")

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
