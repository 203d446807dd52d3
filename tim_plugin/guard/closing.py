"""The few lines with which a run closes. They come from its record, by the doctor's own judgement."""

import shlex
from collections import Counter
from pathlib import Path
from statistics import median

from tim_plugin.data.record import Record
from tim_plugin.doctor.diagnosis import RunOutput, diagnose
from tim_plugin.doctor.evidence.captures import CaptureStats

_LISTED = 3


def closing_lines(record: Record, folder: Path) -> list[str]:
    """`record` is of one launch, and has a step or an incident."""
    has_guard = record.settings is not None and record.settings.guard != "none"
    diagnosis = diagnose(RunOutput(CaptureStats(), record))
    k3 = record.series("k3_on_policy")
    steps = len(record.series("k3"))
    lines = [f"verdict: {diagnosis.verdict}"]
    if not k3 and diagnosis.healthy:
        lines = ["verdict: unknown, since no token from the trainer's own weights was measured."]
    if k3:
        largest = max(k3, key=k3.__getitem__)
        over = f"steps {min(k3)} to {max(k3)}"
        if record.series("k3") != k3:
            over = f"the tokens with no lag, which {len(k3)} of {steps} steps had"
        lines.append(
            f"mismatch: over {over}, the median k3 is {median(k3.values()):.2g}, and the largest {k3[largest]:.2g}, "
            f"at step {largest}."
        )
    if has_guard:
        lines += [f"weight syncs: {_syncs(record)}.", f"incidents: {_incidents(record)}."]
    else:
        lines.append("guard: off, so no sync and no batch was checked.")
    if record.checkpoints:
        lines.append(f"checkpoints: {_checkpoints(record)}.")
    return [*lines, f"more: tim doctor {shlex.quote(str(folder))}"]


def _syncs(record: Record) -> str:
    syncs = list(record.syncs.values())
    if not syncs:
        return "none was checked"
    passed = [sync.verified for sync in syncs if sync.verified]
    failed = sum(bool(sync.faults) for sync in syncs)
    parts = [f"{len(passed)} of {len(syncs)} passed the check"]
    if passed and min(passed) < 1:
        parts[0] += f", which proved at least {int(100 * min(passed))}% of their bytes"
    if failed:
        parts.append(f"{failed} did not land")
    if unchecked := len(syncs) - len(passed) - failed:
        parts.append(f"{unchecked} went unchecked")
    return "; ".join(parts)


def _incidents(record: Record) -> str:
    if not record.incidents:
        return "none"
    states = Counter(incident.state for incident in record.incidents)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    gravest = sorted(record.incidents, key=lambda incident: incident.state == "repaired")[:_LISTED]
    examples = ", ".join(f"{incident.finding.cause} at {incident.steps}" for incident in gravest)
    return f"{counts} ({examples}{', ...' if len(record.incidents) > _LISTED else ''})"


def _checkpoints(record: Record) -> str:
    sound = [step for step, is_sound in record.checkpoints.items() if is_sound]
    if not sound:
        return "every checkpoint of this launch was trained on a batch with a fault"
    return f"global_step_{max(sound)} is the latest that was trained on no batch with a known fault"
