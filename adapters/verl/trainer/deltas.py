"""When a sync of deltas is checked. That needs a gather of the whole model, which is what deltas are meant to spare."""

import time
from typing import Any

from tim_adapters.verl import compat, workers
from tim_adapters.verl.actor import resend

# Every sync is checked while one takes no longer than this. Otherwise checks take at most this share of the run.
_FREE_SECONDS = 2.0
_SHARE = 0.01


class DeltaChecks:
    """A lost delta stays lost, so a later check still finds it. With `always`, no sync goes unchecked."""

    def __init__(self, always: bool) -> None:
        self._always = always
        self._exports: bool | None = False  # None after a change that failed
        self._checked_seconds = 0.0
        self._unchecked_seconds = 0.0
        self._last_check = 0.0
        self._is_seeded = False

    def prepare(self, manager: Any) -> bool:
        """Returns whether the coming sync is to be checked."""
        # Until one sync has gone unchecked, all of a checked one's time counts as the cost.
        cost = self._checked_seconds - self._unchecked_seconds
        is_due = self._always or cost <= max(_FREE_SECONDS, _SHARE * (time.monotonic() - self._last_check))
        if is_due != self._exports:
            change = resend.export_after_deltas
            undo = resend.stop_exporting
            self._exports = None
            workers.on_all_or_none(compat.sync_senders(manager), *((change, undo) if is_due else (undo, change)))
            self._exports = is_due
        return is_due

    def note(self, seconds: float, is_checked: bool) -> None:
        """A sync took this long. The first sends whole tensors anyway, and says nothing of the cost."""
        if not is_checked:
            self._unchecked_seconds = seconds
        elif self._is_seeded:
            self._checked_seconds = seconds
            self._last_check = time.monotonic()
        self._is_seeded = True
