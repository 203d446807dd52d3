"""The incidents that a run recorded: in its record, and in the captures that the guard saved."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tim_plugin.data.findings import Incident
from tim_plugin.data.record import Record
from tim_plugin.doctor.evidence.captures import CaptureStats


def merge_incidents(recorded: Sequence[Incident], saved: Iterable[Incident], stats: CaptureStats) -> list[Incident]:
    """Incidents that were `saved` in captures count where the record lacks them. Each knows only of its own step."""
    found: list[Incident] = []
    for incident in sorted(saved, key=lambda incident: incident.last_step):
        cause = incident.finding.cause
        if any(known.finding.cause == cause and known.covers(incident.last_step) for known in recorded):
            continue
        last_step = incident.last_step
        # The guard saves a lasting fault less and less often, and marks each step after a broken sync.
        while incident.finding.basis == "proof" and last_step + 1 in stats.unverified_steps:
            last_step += 1
        earlier = next((known for known in reversed(found) if known.finding.cause == cause), None)
        if earlier and incident.first_step <= earlier.last_step + 1:
            earlier.last_step = max(earlier.last_step, last_step)
        else:
            found.append(replace(incident, last_step=last_step))
    for incident in found:
        incident.state = "passed" if incident.last_step < max(stats.steps, default=0) else "open"
    return sorted([*recorded, *found], key=lambda incident: incident.first_step)


def in_latest_launches(incidents: Sequence[Incident], record: Record) -> list[Incident]:
    """A record keeps the incidents of steps that a resume has since replaced, which say nothing of what came after.

    So after a resume, one that is over counts only if the syncs that are still recorded bear it out.
    """
    if record.launches <= 1:
        return list(incidents)
    broken = [step for step, sync in record.syncs.items() if sync.faults]
    return [incident for incident in incidents if incident.state == "open" or any(map(incident.covers, broken))]
