"""The sessions that are not in memory: this proxy's idle ones, and those that earlier proxies left."""

from collections.abc import Callable
from pathlib import Path

from tim_plugin.log import logger
from tim_plugin.proxy.chat_request import ChatRequest
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.journal import Journal, read_journal
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.store import Store, idle_seconds

# Reads the request that has come for a session. It may refer to that session's stored replies.
ReadRequest = Callable[[Session], ChatRequest]
EXPIRED = "session_expired"


class IdleSessions:
    """A session of this proxy's comes back whole, or is an error. One of an earlier proxy's may be another job's."""

    def __init__(self, start: Callable[[], Session], store: Store | None, timeout: float) -> None:
        self._start = start
        self._store = store
        self._timeout = timeout
        self._own: dict[str, tuple[Path, int] | None] = {}  # the journal and its number of turns, if there is one
        self._left: dict[str, list[Path]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._own or name in self._left

    def recover(self) -> int:
        """Returns how many IDs earlier proxies left. Raises OSError."""
        self._left = self._store.recover() if self._store else {}
        return len(self._left)

    def add(self, name: str, journal: Journal | None, turns: int) -> None:
        """Its capture has been written. Raises OSError."""
        if self._store and journal:
            self._store.release(journal)
        self._own[name] = (journal.path, turns) if journal else None

    def discard(self, name: str) -> None:
        self._own.pop(name, None)
        self._left.pop(name, None)

    def claim(self, name: str, read: ReadRequest | None) -> tuple[Session, Journal] | None:
        """Returns the session that a request for this ID goes on with, if any.

        `read` is None if it asks for no completion.
        """
        if name in self._own:
            return self._claim_own(name)
        assert self._store
        may_go_on = read is None or self._may_go_on(read)
        for path in self._left.get(name, ()):
            # In a folder of the user's choice, a recent ID is taken to mean the same episode.
            is_same = not self._store.is_default and idle_seconds(path) <= self._timeout
            if not (is_same or may_go_on):
                continue
            try:
                session, journal = self._load(path)
                if journal.header.model != self._store.model:
                    logger.warning(f"Session {name} of {journal.header.model} stays in {self._store.capture_of(path)}.")
                elif is_same or read is None or _goes_on(session, read):
                    self._store.claim(journal)
                    return session, journal
            except FileNotFoundError:  # another proxy has it now
                continue
            except (OSError, ValueError) as error:
                raise self._unreadable(path, error) from None
        return None

    def _claim_own(self, name: str) -> tuple[Session, Journal]:
        if not (own := self._own[name]) or not self._store:
            problem = f"The session was idle for over {self._timeout:g} s, and under --no-capture its turns are gone."
            raise ApiError(410, f"{problem} DELETE it to use its ID again.", EXPIRED)
        path, count = own
        try:
            session, journal = self._load(path)
            if len(session.turns) < count:
                raise ValueError(f"it holds {len(session.turns)} of {count} turns")
            self._store.claim(journal)
        except (OSError, ValueError) as error:
            raise self._unreadable(path, error) from None
        return session, journal

    def _load(self, path: Path) -> tuple[Session, Journal]:
        journal, turns, problem = read_journal(path)
        if problem or not journal:
            raise ValueError(problem or "it is empty")
        session = self._start()
        session.history.started = journal.header.started
        session.add(turns)
        return session, journal

    def _may_go_on(self, read: ReadRequest) -> bool:
        """Returns False for a request that plainly starts a conversation, which spares reading any journal."""
        try:
            chat_request = read(self._start())
        except ApiError:  # as when it refers to a stored reply
            return True
        return chat_request.raw is not None or any(message.role == "assistant" for message in chat_request.messages)

    def _unreadable(self, path: Path, error: Exception) -> ApiError:
        assert self._store
        logger.warning(f"{path} cannot be read: {error}. Its turns were saved as {self._store.capture_of(path)}.")
        problem = "The session was idle, and its journal cannot be read. The proxy's log names its capture file."
        return ApiError(410, f"{problem} DELETE it to use its ID again.", EXPIRED)


def _goes_on(session: Session, read: ReadRequest) -> bool:
    try:
        return session.is_continued_by(read(session))
    except ApiError:
        return False
