"""Follows each finding from the step at which it opens to the one at which it is repaired, or has passed."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, get_args

from tim_plugin.data.findings import Finding, Incident, Severity, strength
from tim_plugin.data.record import IncidentState, RecordWriter

Listener = Callable[[Incident], None]


class IncidentLog:
    """Each change goes to the run's record at once, so that a run which is killed loses none.

    The `listeners` hear of an incident when it opens, when it becomes a fault, and when it closes.
    """

    def __init__(self, record: RecordWriter) -> None:
        self.listeners: list[Listener] = []
        self._record = record
        self._open: dict[str, tuple[int, Incident]] = {}
        # The incidents whose only finding is being repaired, and has reached no batch yet.
        self._held_back: set[str] = set()
        self._first_closed_fault: int | None = None
        self._numbers = itertools.count(1)

    @property
    def status(self) -> int:
        """Returns 0 for no open incident, 1 for a suspicion and 2 for a fault."""
        return max((_rank(incident.finding) for _, incident in self._open.values()), default=0)

    @property
    def first_spoilt_step(self) -> int | None:
        """Returns the first whose batch had a fault that was not repaired."""
        steps = [incident.first_step for _, incident in self._open.values() if incident.finding.severity == "fault"]
        if self._first_closed_fault is not None:
            steps.append(self._first_closed_fault)
        return min(steps, default=None)

    def note(self, step: int, finding: Finding, kind: str | None = None) -> Incident:
        """The finding holds for this step's batch. Findings of one `kind`, by default their cause, are one incident."""
        kind = kind or finding.cause
        self._held_back.discard(kind)
        is_new = kind not in self._open
        if is_new:
            self._open[kind] = next(self._numbers), Incident(finding, step, step)
        number, incident = self._open[kind]
        is_graver = _rank(finding) > _rank(incident.finding)
        says_more = _weight(finding) > _weight(incident.finding)
        if says_more:
            incident.finding = finding
        if is_new or says_more or step > incident.last_step:
            incident.last_step = max(incident.last_step, step)
            self._write(number, incident, with_finding=is_new or says_more)
        if is_new or is_graver:
            self._tell(incident)
        return replace(incident)

    def begin_repair(self, step: int, finding: Finding) -> None:
        """Follow it with `note` if the repair fails, and else with `note_repaired`."""
        if finding.cause not in self._open:
            self.note(step, finding)
            self._held_back.add(finding.cause)

    def note_repaired(self, step: int, finding: Finding) -> Incident:
        """An incident that has spoilt earlier batches is left to pass, and the repair stands beside it."""
        if finding.cause in self._held_back:
            self._held_back.remove(finding.cause)
            number, incident = self._open.pop(finding.cause)
        else:
            number = next(self._numbers)
            incident = Incident(finding, step, step)
        self._close(number, incident, "repaired")
        return replace(incident)

    def end_step(self, step: int) -> None:
        for kind, (number, incident) in list(self._open.items()):
            if incident.last_step >= step:
                continue
            if incident.finding.severity == "fault":
                self._first_closed_fault = min(self._first_closed_fault or step, incident.first_step)
            del self._open[kind]
            self._close(number, incident, "passed")

    def _close(self, number: int, incident: Incident, state: Literal["repaired", "passed"]) -> None:
        incident.state = state
        self._write(number, incident, with_finding=state == "repaired")
        self._tell(incident)

    def _write(self, number: int, incident: Incident, with_finding: bool) -> None:
        finding = incident.finding if with_finding else None
        self._record.add(IncidentState(number, incident.first_step, incident.last_step, incident.state, finding))

    def _tell(self, incident: Incident) -> None:
        for listener in self.listeners:
            listener(replace(incident))


def _rank(finding: Finding) -> int:
    return get_args(Severity).index(finding.severity)


def _weight(finding: Finding) -> tuple[int, int]:
    return _rank(finding), strength(finding)
