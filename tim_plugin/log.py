"""The plugin's logger, `tim_plugin`. It has a handler of its own, since veRL and Ray hide all below a warning."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

_QUIET_SECONDS = 3  # work that takes longer shows its progress
_Item = TypeVar("_Item")


class _Console(logging.StreamHandler):
    """Warnings go to stderr and the rest to stdout, whatever those are by then: Ray replaces both."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno >= logging.WARNING:
            return f"tim-plugin {record.levelname}: {text}"
        return text


logger = logging.getLogger("tim_plugin")
logger.addHandler(_Console())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def progress(items: Iterable[_Item], what: str, unit: str) -> Iterable[_Item]:
    """Returns `items`, with a bar on stderr once they have taken a few seconds."""
    from tqdm import tqdm

    return tqdm(items, what, unit=f" {unit}", delay=_QUIET_SECONDS, mininterval=1, leave=False)


class Throttle:
    """Backs off from a problem that lasts: each kind is due at its 1st, 2nd, 4th, 8th occurrence, and so on.

    It is also due at each of the first `always` occurrences.
    """

    def __init__(self, always: int = 0) -> None:
        self._always = always
        self._seen: Counter[str] = Counter()

    def is_due(self, kind: str) -> bool:
        self._seen[kind] += 1
        return self._seen[kind] <= self._always or self._seen[kind].bit_count() == 1

    def count(self, kind: str) -> int:
        return self._seen[kind]

    def forget(self, kind: str) -> None:
        del self._seen[kind]
