"""A diagnosis, a post-mortem and a calibration as text for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import Finding, Incident
from tim_plugin.doctor import comparison
from tim_plugin.doctor.calibrate.calibration import Calibration
from tim_plugin.doctor.diagnosis import Diagnosis
from tim_plugin.doctor.next_steps import NextStep
from tim_plugin.doctor.postmortem import PostMortem
from tim_plugin.doctor.thresholds import REFERENCES

_INCIDENTS_SHOWN = 20


def printable(text: str) -> str:
    """File names and a file's own text may hold a terminal's escape codes."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1] for character in text
    )


def summary(diagnosis: Diagnosis) -> str:
    stats = diagnosis.stats
    lines = [diagnosis.verdict, *_findings(diagnosis.findings), *_incidents(diagnosis.incidents)]
    if diagnosis.timeline.turned_at is not None:
        lines += ["", _wrapped(str(diagnosis.timeline))]
    lines += _next_steps(diagnosis.next_steps)
    if diagnosis.live:
        lines += _measured(diagnosis.live)
    lines.append("")
    if stats.rows:
        lines.append(f"{stats.rows} trajectories, {stats.sampled} sampled tokens")
    if metrics := stats.metrics:
        lines.append(
            f"k3 {metrics['tim/k3']:.2e}, mean |d| {metrics['tim/abs_diff_mean']:.2e}, "
            f"max |d| {metrics['tim/abs_diff_max']:.2e}"
        )
        lines.append(f"To pass, k3 may be up to {diagnosis.limit}.")
        lines.append("For scale, k3 of " + "; ".join(f"{name} {k3:.1e}" for name, k3 in REFERENCES.items()))
    lines += map(_wrapped, diagnosis.notes)
    return printable("\n".join([*lines, *_untested(diagnosis.untested)]))


def postmortem_summary(postmortem: PostMortem) -> str:
    lines = [_wrapped(postmortem.verdict)]
    if postmortem.timeline.turned_at is not None:
        lines += ["", _wrapped(postmortem.timeline.sequence)]
    lines += _incidents(postmortem.incidents)
    lines += _next_steps(postmortem.next_steps)
    lines += ["", *map(_wrapped, postmortem.notes), *_untested(postmortem.untested)]
    return printable("\n".join(lines))


def side_by_side(runs: Sequence[Diagnosis], names: Sequence[str]) -> str:
    lines = [comparison.verdict(runs), "", *(f"{key}: {name}" for key, name in zip("AB", names, strict=True))]
    for title, read in (("setting", comparison.settings), ("gap", comparison.gap)):
        first, second = map(read, runs)
        rows = [[key, first.get(key, "-"), second.get(key, "-")] for key in first | second]
        marks = ["<- differs" if title == "setting" and ours != theirs else "" for _, ours, theirs in rows]
        lines += ["", table([[title, "A", "B", ""], *([*row, mark] for row, mark in zip(rows, marks, strict=True))])]
    lines += ["", *(_wrapped(f"{key}: {run.verdict}") for key, run in zip("AB", runs, strict=True))]
    return printable("\n".join(lines))


def live_summary(live: LiveDiagnosis) -> str:
    """This is for a run's log."""
    if live.split:
        verdict = "No fault was found in what was tested."
    else:
        verdict = "It could not be finished."
    if live.findings:
        if live.findings[0].side == "unknown":
            side = ""
        else:
            side = f", in the {live.findings[0].side}"
        verdict = f"Cause: {live.findings[0].cause}{side}."
    heading = f"Step {live.step}: live diagnosis of {live.tokens} tokens in {live.rows} rows, in {live.seconds:.1f} s."
    lines = [f"{heading} {verdict}", *_findings(live.findings), *_measured(live), *_untested(live.untested)]
    return printable("\n".join(lines))


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    for number, finding in enumerate(findings, 1):
        yield from ("", f"{number}. {finding.cause}: {finding.caption}")
        advice = "Try next" if finding.cause == "unknown" else "Fix"
        yield from (_wrapped(finding.evidence, "   "), _wrapped(f"{advice}: {finding.fix}", "   "))
        if finding.ruled_out:
            yield _wrapped(f"Tried, and did not reproduce it: {', '.join(finding.ruled_out)}.", "   ")


def _next_steps(steps: Sequence[NextStep]) -> Iterator[str]:
    if steps:
        yield from ("", "What to do:")
    for step in steps:
        yield "- " + _wrapped(step.text, "  ").lstrip()
        yield from (f"    {command}" for command in step.commands)


def _incidents(incidents: Sequence[Incident]) -> Iterator[str]:
    if incidents:
        shown = incidents[:_INCIDENTS_SHOWN]
        yield from ("", "Incidents that the run recorded:")
        yield table([_incident_cells(incident) for incident in shown])
    if len(incidents) > _INCIDENTS_SHOWN:
        yield f"  and {len(incidents) - _INCIDENTS_SHOWN} more, which --json lists"


def _incident_cells(incident: Incident) -> list[str]:
    finding = incident.finding
    return [incident.steps, finding.cause, finding.side, incident.state, finding.severity]


def _measured(live: LiveDiagnosis) -> Iterator[str]:
    if live.split:
        parts = [
            [part.source, f"{part.k3:.1e}", f"{live.share(part):.0%}", part.fix, f"{part.expected:.1e}"]
            for part in live.parts
        ]
        yield from ("", f"Where the k3 of step {live.step}, {live.k3:.1e}, comes from:")
        yield table([["source", "k3", "share", "removed by", "k3 then"], *parts])
    if live.settings:
        yield from ("", "Settings that differ:")
        yield table(
            [["setting", "checkpoint", "engine", "trainer"], *([key, *values] for key, values in live.settings.items())]
        )
    if live.location:
        yield from ("", str(live.location) if live.location.module else live.location.summary)


def _untested(untested: Sequence[str]) -> list[str]:
    if not untested:
        return []
    return ["", "Not tested:", *(_wrapped(f"- {item}", "  ") for item in untested)]


def table(rows: Sequence[Sequence[str]]) -> str:
    return textwrap.indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  ")


def candidates(calibration: Calibration) -> str:
    clips = [["upper", "tokens clipped", "weight cut", "ESS", "length bias", ""]]
    for clip in calibration.clips:
        cells = f"{clip.upper:g} {clip.clipped:.2%} {clip.cut_weight:.2%} {clip.ess:.3f} {clip.length_bias:+.1%}"
        clips.append([*cells.split(), "<- proposed" if clip == calibration.clip else ""])
    rejections = [["threshold", "sequences dropped", "tokens dropped", "ESS", "length bias", ""]]
    for rejection in calibration.rejections:
        dropped = f"{rejection.sequences:.2%} {rejection.tokens:.2%}"
        cells = f"{rejection.threshold:g} {dropped} {rejection.ess:.3f} {rejection.length_bias:+.1%}"
        rejections.append([*cells.split(), "<- proposed" if rejection == calibration.rejection else ""])
    return "\n\n".join(
        [
            f"{calibration.rows} trajectories, with a budget of {calibration.budget * 100:g}% dropped",
            f"TIS: token weights, clipped above\n{_aligned(clips)}",
            f"Sequence rejection by mean k3, with the proposed TIS\n{_aligned(rejections)}",
            "A negative length bias favours short answers.",
        ]
    )


def _aligned(table: Sequence[Sequence[str]]) -> str:
    return textwrap.indent(tabulate(table, tablefmt="plain", stralign="right", disable_numparse=True), "  ")


def _wrapped(text: str, indent: str = "") -> str:
    # Overrides and paths stay in one piece, to be pasted.
    return textwrap.fill(
        text, 110, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
