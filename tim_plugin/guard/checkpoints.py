"""Keeps, in the run's record, which checkpoints were trained only on batches in which the guard found no fault."""

from collections.abc import Mapping

from tim_plugin.data.record import Checkpoint, RecordWriter
from tim_plugin.guard.incidents import IncidentLog


class CheckpointLog:
    """`known` has, for the step of each checkpoint that led to the current weights, whether it is sound."""

    def __init__(self, record: RecordWriter, incidents: IncidentLog) -> None:
        self.known: dict[int, bool] = {}
        self._record = record
        self._incidents = incidents
        self._started_spoilt = False

    def resume(self, earlier: Mapping[int, bool], step: int) -> None:
        """The launch has loaded the checkpoint of this step. One that the record does not know counts as sound."""
        self.known = {number: is_sound for number, is_sound in earlier.items() if number < step}
        self.known[step] = earlier.get(step, True)
        self._started_spoilt = not self.known[step]

    def is_sound(self, step: int) -> bool:
        """Returns whether the weights after this step's update are sound."""
        spoilt = self._incidents.first_spoilt_step
        return not self._started_spoilt and (spoilt is None or step < spoilt)

    def add(self, step: int) -> None:
        self.known[step] = self.is_sound(step)
        self._record.add(Checkpoint(step, self.known[step]))

    def review(self) -> None:
        """A suspicion that becomes a fault spoils the checkpoints since it opened."""
        if (spoilt := self._incidents.first_spoilt_step) is None:
            return
        for step in [step for step, is_sound in self.known.items() if is_sound and step >= spoilt]:
            self.add(step)
