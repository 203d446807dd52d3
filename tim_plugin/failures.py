"""Keeps an error in the plugin's own work from ending the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from tim_plugin.errors import BrokenJobError, describe
from tim_plugin.log import Throttle, logger


class Failures:
    """Counts the errors of `subject`, and logs each kind less and less often."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._throttle = Throttle()
        self.count = 0

    @contextmanager
    def contained(self, consequence: str, is_fatal: bool = False) -> Iterator[None]:
        """An error in the block is logged with its `consequence`, and goes no further unless it `is_fatal`."""
        try:
            yield
        except Exception as error:
            if is_fatal or isinstance(error, BrokenJobError):
                raise
            self.count += 1
            if self._throttle.is_due(consequence):
                logger.warning("%s failed, so %s: %s. Training goes on.", self._subject, consequence, describe(error))

    def take_count(self) -> int:
        """Returns the errors since the last call."""
        count = self.count
        self.count = 0
        return count
