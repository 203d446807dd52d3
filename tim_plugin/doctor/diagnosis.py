"""Gathers the evidence that a run left behind, asks the judge, and says what the verdict rests on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import Finding, Incident
from tim_plugin.data.record import Record
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor import next_steps
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.curves import Curves
from tim_plugin.doctor.evidence.captures import CaptureStats
from tim_plugin.doctor.evidence.incidents import in_latest_launches, merge_incidents
from tim_plugin.doctor.evidence.patterns import examined, find_defects, suspect_steps
from tim_plugin.doctor.evidence.rescoring import Rescoring, lacking_images, rescore, with_trainer
from tim_plugin.doctor.evidence.timeline import Timeline, find_timeline
from tim_plugin.doctor.judge import Evidence, judge
from tim_plugin.doctor.next_steps import NextStep
from tim_plugin.doctor.rescore.scorer import Reference
from tim_plugin.doctor.thresholds import FEW_TOKENS, Limit, healthy_limit
from tim_plugin.doctor.trend import Rise, StepKL, Trend
from tim_plugin.errors import TimError

_SHOWN = 3  # rises and incidents, in the verdict's sentence


@dataclass
class RunOutput:
    """What a run left behind. `notes` say what was not read."""

    stats: CaptureStats
    record: Record = field(default_factory=Record)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    notes: list[str] = field(default_factory=list)


@dataclass
class Diagnosis:
    """`findings` has the likeliest cause first. `notes` say what was examined, and `untested` what could not be.

    `live` is the first live diagnosis that found a fault, or else the latest. `levels` has each step's k3.
    `unscored` names the rows that lack their images.
    """

    stats: CaptureStats
    findings: list[Finding]
    notes: list[str]
    limit: Limit
    untested: list[str]
    live: LiveDiagnosis | None
    rises: Sequence[Rise]
    incidents: Sequence[Incident]
    timeline: Timeline
    info: RunInfo
    levels: Mapping[int, StepKL]
    curves: Curves
    checkpoints: Checkpoints
    next_steps: list[NextStep]
    unscored: str | None = None

    @property
    def healthy(self) -> bool:
        return not self.findings

    @property
    def verdict(self) -> str:
        return " ".join(filter(None, (self._conclusion, self.unscored)))

    @property
    def _conclusion(self) -> str:
        if self.healthy and self.timeline.turned_at is not None:
            return f"{self.timeline.turn} There is no sign of a mismatch in what was tested."
        if self.healthy:
            if self.incidents:  # any that was not repaired would be a finding
                return "Healthy after repairs: each fault that the guard found was repaired before its update."
            return "Healthy: no sign of a fault in what was tested."
        first = self.findings[0]
        if first.is_named:
            sentences = [f"Mismatch. Likeliest cause: {first.cause}."]
        else:
            sentences = ["A gap that I cannot explain."]
        spoilers = [incident for incident in self.incidents if incident.state != "repaired"]
        recorded = [incident.steps for incident in spoilers if incident.finding.cause == first.cause]
        if recorded and first.is_named:
            later = " and later" if len(recorded) > _SHOWN else ""
            sentences.append(f"The run recorded it at {', '.join(recorded[:_SHOWN])}{later}.")
        return " ".join([*sentences, *(f"{rise}." for rise in self.rises[:_SHOWN])])

    def as_json(self) -> dict[str, object]:
        def rises(kind: str) -> list[dict[str, object]]:
            return [asdict(rise) for rise in self.rises if rise.kind == kind]

        return {
            "healthy": self.healthy,
            "verdict": self.verdict,
            "rows": self.stats.rows,
            "tokens": self.stats.sampled,
            "limit": asdict(self.limit),
            "jumps": rises("jump"),
            "creeps": rises("creep"),
            "metrics": self.stats.metrics,
            "findings": [asdict(finding) for finding in self.findings],
            "incidents": [incident.as_json() for incident in self.incidents],
            "timeline": asdict(self.timeline),
            "next_steps": [asdict(step) for step in self.next_steps],
            "notes": self.notes,
            "untested": self.untested,
            "live": asdict(self.live) if self.live else None,
        }


def diagnose(output: RunOutput, reference: Reference | None = None) -> Diagnosis:
    stats = output.stats
    record = output.record
    notes = list(output.notes)
    if not stats.rows and not record.steps and not record.incidents:
        raise TimError(" ".join(["the capture holds no trajectory with a sampled token, where mask is 1.", *notes]))
    if reference and len({row.info for row in stats.sample}) > 1:
        notes.append("Only rows with the same sampling settings are rescored. The other rows are not.")
    unscored = lacking_images(stats, reference) if reference else None
    live = _telling(stats.diagnoses)
    incidents = merge_incidents(record.incidents, stats.incidents, stats)
    if stats.rows and not stats.is_compared:
        stats = _with_stand_in(stats, reference, notes, has_more=bool(live or incidents or record.steps))
    if stats.rows or not record.settings:
        info = stats.info
    else:
        info = record.settings.info
    recorded = {step: level for step, values in record.steps.items() if (level := StepKL.from_record(values))}
    levels = stats.by_step.levels() | recorded
    rises = list(Trend(sorted(levels.items())).rises)
    steps = suspect_steps(stats, rises)
    if (searched := len(examined(stats, steps, lambda _: True))) < stats.rows:
        notes.append(f"Patterns were searched for in {searched} of the {stats.rows} rows, and in the worst rows.")
    if reference and stats.is_compared:
        rescoring = rescore(stats, reference, steps)
    else:
        rescoring = Rescoring(None)
    notes += [*rescoring.notes, *_record_notes(output, has_model=reference is not None)]
    is_replayed = bool(stats.rows) and all(row.is_replayed for row in stats.sample)
    limit = healthy_limit(info, is_replayed, rescoring.rounding_k3)
    curves = Curves.from_record(record)
    checkpoints = replace(output.checkpoints, soundness=record.checkpoints)
    timeline = find_timeline(curves, in_latest_launches(incidents, record), checkpoints)
    evidence = Evidence(
        info,
        stats,
        [_dated(incident) for incident in incidents],
        recorded,
        rises,
        live,
        rescoring.experiment,
        limit,
        rescoring.lost_updates,
        timeline,
        stats.image_differences,
    )
    untested = list(_untested(evidence, reference, rescoring, record, len([step for step in levels if step >= 0])))
    if unscored:
        untested.append("the rows that lack their images: rescoring draws no conclusion from them")
    findings = judge(evidence)
    advice = _next_steps(timeline, checkpoints, findings, record)
    return Diagnosis(
        stats,
        findings,
        notes,
        limit,
        untested,
        live,
        rises,
        incidents,
        timeline,
        info,
        levels,
        curves,
        checkpoints,
        advice,
        unscored,
    )


def _next_steps(
    timeline: Timeline, checkpoints: Checkpoints, findings: Sequence[Finding], record: Record
) -> list[NextStep]:
    """A cause that is named has a fix of its own."""
    steps = list(next_steps.resume(timeline, checkpoints)) if record.steps else []
    if timeline.turned_at is not None and not any(finding.is_named for finding in findings):
        corrects = record.settings is not None and "tis" in record.settings.features
        is_suspect = bool(findings) or timeline.mismatch == "led"
        steps += next_steps.turn_on(timeline, is_suspect, has_plugin=True, corrects=corrects)
    return steps


def _with_stand_in(stats: CaptureStats, reference: Reference | None, notes: list[str], has_more: bool) -> CaptureStats:
    """This is for a capture with no `trainer_log_probs`. It `has_more` if the run left other evidence."""
    defects = find_defects(stats)
    if reference is None and not defects and not has_more:
        raise TimError(
            f"{stats.sample[0].where}: trainer_log_probs is missing, as in every row, so there is nothing to "
            "compare the engine with. Pass --model, whose log-probs then stand in for the trainer's"
        )
    if reference is None or any(finding.share == 1 for finding in defects):
        notes.append("With no trainer_log_probs, only the engine's were checked.")
        return stats
    notes.append("The capture has no trainer_log_probs, so --model stands in for the trainer, on a sample.")
    filled = CaptureStats.of(with_trainer(stats, reference))
    filled.defects |= stats.defects
    filled.image_differences = stats.image_differences
    filled.least_lag = stats.least_lag
    return filled


def _telling(diagnoses: Sequence[LiveDiagnosis]) -> LiveDiagnosis | None:
    ordered = sorted(diagnoses, key=lambda live: live.step)
    named = [live for live in ordered if live.causes]
    found = [live for live in ordered if live.findings]
    finished = [live for live in ordered if live.split]
    return next(iter(named or found or finished[-1:] or ordered[-1:]), None)


def _dated(incident: Incident) -> Incident:
    finding = replace(incident.finding, evidence=f"Recorded at {incident.steps}. {incident.finding.evidence}")
    return replace(incident, finding=finding)


def _record_notes(output: RunOutput, has_model: bool) -> Iterable[str]:
    record = output.record
    if record.steps:
        launches = f", from {record.launches} launches" if record.launches > 1 else ""
        yield f"The run's record has steps {min(record.steps)} to {max(record.steps)}{launches}."
    if not output.stats.rows and record.settings and record.settings.captures:
        yield f"Its captures were written to {record.settings.captures}."
    if not output.stats.rows and has_model:
        yield "There is no capture here, so --model was not used."


def _untested(
    evidence: Evidence, reference: Reference | None, rescoring: Rescoring, record: Record, steps: int
) -> Iterable[str]:
    """Yields what this output and these models could not show, and why."""
    stats = evidence.stats
    tokens = int(stats.sums.get("sampled", 0))
    if evidence.live:
        yield from (f"in the live diagnosis, {gap}" for gap in evidence.live.untested)
    elif not stats.rows and record.settings and record.settings.captures:
        yield "anything that the guard does not check: for that, pass the folder of its captures, and --model"
    elif not stats.rows:
        yield "anything that the guard does not check: that needs captures (++tim.capture.dir=captures) and --model"
    elif rescoring.experiment is None:
        lacking = "a --model that one side matches" if reference else "--model"
        yield f"weights, positions, routes and precision, and this model's own rounding: they need {lacking}"
    elif reference and not reference.earlier:
        yield "whether a side or its prefix cache holds an older checkpoint: that needs --earlier"
    if rescoring.lacks_routes:
        yield "the routes: the capture had no room for those of the rescored rows (tim.capture.step_bytes)"
    if steps <= 1:
        yield "jumps: they need two steps with tokens of the current weights"
    if unproved := [step for step, sync in record.syncs.items() if not sync.verified and not sync.faults]:
        yield f"{len(unproved)} weight syncs, from the one before step {min(unproved)}: the guard could not read them"
    elif not record.syncs and not any(row.is_verified or row.sync_fault for row in stats.sample):
        yield "the weight sync: the capture has no record that the guard verified it"
    if stats.lagging:
        yield (
            f"the {stats.lagging / stats.sums['tokens']:.0%} of the tokens that are declared to come from older "
            "weights, except for shifts, filler and non-finite values"
        )
    if tokens < stats.sampled:
        yield f"the gap on {stats.sampled - tokens} tokens: they have no trainer_log_probs"
    if 0 < tokens < FEW_TOKENS:
        yield f"any weak fault: {tokens} tokens are too few"
