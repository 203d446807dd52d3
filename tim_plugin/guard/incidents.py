"""Follows each finding from the step at which it opens to the one at which it has passed."""

import itertools
from dataclasses import replace
from typing import get_args

from tim_plugin.data.findings import Finding, Incident, Severity, strength
from tim_plugin.data.record import IncidentState, RecordWriter


class IncidentLog:
    """Each change goes to the run's record at once, so that a run which is killed loses none."""

    def __init__(self, record: RecordWriter) -> None:
        self._record = record
        self._open: dict[str, tuple[int, Incident]] = {}
        self._numbers = itertools.count(1)

    def note(self, step: int, finding: Finding, kind: str | None = None) -> Incident:
        """The finding holds for this step's batch. Findings of one `kind`, by default their cause, are one incident."""
        kind = kind or finding.cause
        is_new = kind not in self._open
        if is_new:
            self._open[kind] = next(self._numbers), Incident(finding, step, step)
        number, incident = self._open[kind]
        says_more = _weight(finding) > _weight(incident.finding)
        if says_more:
            incident.finding = finding
        if is_new or says_more or step > incident.last_step:
            incident.last_step = max(incident.last_step, step)
            self._write(number, incident, with_finding=is_new or says_more)
        return replace(incident)

    def end_step(self, step: int) -> None:
        for kind, (number, incident) in list(self._open.items()):
            if incident.last_step < step:
                incident.state = "passed"
                self._write(number, incident, with_finding=False)
                del self._open[kind]

    def _write(self, number: int, incident: Incident, with_finding: bool) -> None:
        finding = incident.finding if with_finding else None
        self._record.add(IncidentState(number, incident.first_step, incident.last_step, incident.state, finding))


def _weight(finding: Finding) -> tuple[int, int]:
    return get_args(Severity).index(finding.severity), strength(finding)
