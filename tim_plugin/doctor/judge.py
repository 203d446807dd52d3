"""The only place that turns evidence into findings. The guard, the live diagnosis, the doctor and calibrate ask it.

Evidence outranks in this order: the proof of a sync or of a row's images, a live experiment, rescoring, a pattern.
Weaker evidence never clears what stronger evidence found. A cause is named when it is proved, reproduces most of a
side's departure, or has a pattern that nothing else gives. Any other gap is `unknown`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import UNKNOWN, Finding, Incident, Severity, ranked, strength
from tim_plugin.data.image_check import ImageDifference
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor import thresholds
from tim_plugin.doctor.cause import RunHistory
from tim_plugin.doctor.causes import all_causes, non_finite, precision, token_shift
from tim_plugin.doctor.evidence.captures import CaptureStats
from tim_plugin.doctor.evidence.experiment import AFTER_EXPERIMENTS, Departure, Experiment
from tim_plugin.doctor.evidence.images import image_proofs
from tim_plugin.doctor.evidence.patterns import PatternMatch, find_defects, find_patterns, match_all, suspect_steps
from tim_plugin.doctor.evidence.timeline import Timeline
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.table import TINY
from tim_plugin.doctor.trend import Rise, StepKL

_NEEDS_MODEL = "Run tim doctor with --model set to the checkpoint of that step, and --earlier to the one before."
_MOST = 0.5  # of a gap, which a pattern has to account for
_LEAST_REST = 0.15  # of the gap: what a named cause leaves is reported if it is more
# Noise tips rounded values the other way, so the right rounding may leave this share of a departure, and this many
# times its own effect.
_ROUNDED_SHARE = 0.85
_ROUNDED_EFFECT = 1.3
_WORSE_STEP = 3  # a step with this many times the gap of an experiment's has a fault that it did not see
# The padding that the longest shift leaves in a row, and its share of the gap.
_EDGE_TOKENS = 3
_EDGE_SHARE = 0.05


@dataclass(frozen=True)
class Evidence:
    """All that is known of a run, or of one step.

    Attributes:
        incidents: what the run recorded. Those of a sync are proofs.
        levels: each step's k3 by the run's record, and `rises` the jumps and creeps in it or in the captures.
        live: a diagnosis that has been judged. `experiment` is a new one, or a rescoring.
        limit: on k3, for a healthy run. Without it, a gap that is within rounding's reach is not judged.
        lost_updates: what rescoring found of the weights' rounding, which is the cause only of a gap that is too large.
        images: the rows whose images differ between the two sides, by name.
    """

    info: RunInfo
    stats: CaptureStats = field(default_factory=CaptureStats)
    incidents: Sequence[Incident] = ()
    levels: Mapping[int, StepKL] = field(default_factory=dict)
    rises: Sequence[Rise] = ()
    live: LiveDiagnosis | None = None
    experiment: Experiment | None = None
    limit: thresholds.Limit | None = None
    lost_updates: Finding | None = None
    timeline: Timeline = field(default_factory=Timeline)
    images: Sequence[tuple[str, ImageDifference]] = ()


def judge(evidence: Evidence) -> list[Finding]:
    """The likeliest cause comes first. None means that no gap was found in what was tested."""
    spoilers = [incident for incident in evidence.incidents if incident.state != "repaired"]
    evidence = replace(evidence, incidents=spoilers)
    from_history = _from_history(evidence)
    proofs = [incident.finding for incident in evidence.incidents if incident.finding.basis == "proof"]
    proofs += [finding for finding in from_history if finding.basis == "proof"]
    proofs += image_proofs(evidence.images)
    suspects = [finding for finding in from_history if finding.basis != "proof"]
    tested = _from_experiments(evidence)
    findings = [*proofs, *tested]
    if not any(finding.share for finding in tested):
        findings += _from_patterns(evidence, suspects)
    if not any(finding.share for finding in findings):
        findings += _remaining_gap(evidence, suspects)
    findings = _with_defects(evidence.stats, findings)
    findings += [
        incident.finding for incident in evidence.incidents if not _is_superseded(incident, findings, evidence)
    ]
    return [_advised(finding, evidence) for finding in ranked(_strongest(findings))]


def is_bug(finding: Finding) -> bool:
    """Returns whether a correction would hide it, and not remedy it.

    A later release may have recorded a cause that is new.
    """
    cause = all_causes().get(finding.cause)
    return finding.is_named and (cause is None or cause.is_bug)


def _is_proved(evidence: Evidence, step: int | None) -> bool:
    """Wrong weights explain whatever shape the gap of that step has."""
    return any(incident.finding.basis == "proof" and incident.covers(step) for incident in evidence.incidents)


def _from_history(evidence: Evidence) -> list[Finding]:
    stats = evidence.stats
    rise = next(iter(evidence.rises), None)
    raised = [row for row in stats.sample if not rise or row.step_key >= rise.step]
    history = RunHistory(evidence.info, rise, bool(raised) and all(row.is_verified for row in raised), stats.least_lag)
    found = (cause.from_history(history) for cause in all_causes().values() if cause.from_history)
    return list(filter(None, found))


def _from_experiments(evidence: Evidence) -> list[Finding]:
    outcomes = []
    if evidence.live:
        outcomes.append((evidence.live.step, evidence.live.dated_findings))
    if evidence.experiment:
        outcomes.append((evidence.experiment.step_key, _conclude(evidence.experiment)))
    findings = [found for step, own in outcomes for found in own if found.is_named or not _is_proved(evidence, step)]
    # What one experiment could not explain, the other may have.
    if len(outcomes) > 1:
        for _, own in outcomes:
            if sum(finding.share for finding in own if finding.is_named) > _MOST:
                findings = [finding for finding in findings if finding.is_named or finding in own]
    return findings


def _conclude(experiment: Experiment) -> list[Finding]:
    findings = list(experiment.shown)
    for departure in experiment.departures:
        findings += _of_departure(departure)
    findings = [replace(finding, basis=experiment.basis) for finding in findings]
    return [finding if finding.share else replace(finding, severity="gap") for finding in findings]


def _of_departure(departure: Departure) -> list[Finding]:
    suspects = [*departure.candidates, *departure.suspects]
    if _is_reproduced(departure):
        rest = departure.share - sum(finding.share for finding in departure.candidates)
        if rest < _LEAST_REST or departure.rounding_effect:
            return list(departure.candidates)
        evidence = f"With that, the {departure.side} is still a mean |d| of {departure.left:.2g} from the model."
        return [*departure.candidates, Finding(UNKNOWN, departure.side, rest, evidence, departure.fix)]
    matches = match_all(departure.table) if departure.table else []
    # A cause whose trials have just failed is not named for its looks.
    named = _named_match(matches, has_risen=False)
    if named and named.side in (departure.side, "unknown"):
        is_refuted = named.cause in departure.ruled_out and not matches[0].pattern.is_beyond_trials
        if not is_refuted:
            return [replace(named, side=departure.side, share=named.share * departure.share)]
    suspects += [match.finding for match in matches if match.finding.side in (departure.side, "unknown")]
    unknown = Finding(
        UNKNOWN, departure.side, departure.share, departure.evidence, departure.fix, module=departure.module
    )
    unknown = _with_suspects(unknown, suspects)
    ruled_out = tuple(sorted(set(departure.ruled_out) - set(unknown.suspects)))
    return [replace(unknown, ruled_out=ruled_out)]


def _is_reproduced(departure: Departure) -> bool:
    """Any change that flattens a policy comes near one that is broken, so a change has to beat a constant too."""
    if not departure.candidates:
        return False
    if departure.left <= thresholds.REPRODUCED_SHARE * min(departure.size, departure.spread):
        return True
    return departure.left <= min(_ROUNDED_SHARE * departure.size, _ROUNDED_EFFECT * departure.rounding_effect)


def _named_match(matches: Sequence[PatternMatch], has_risen: bool, least_share: float = _MOST) -> Finding | None:
    """The most particular pattern decides."""
    if not matches:
        return None
    pattern, finding = matches[0]
    is_shown = pattern.is_conclusive and (pattern.holds_over_steps or not has_risen)
    if is_shown and (finding.share > least_share or pattern.in_any_row):
        return finding
    return None


def _from_patterns(evidence: Evidence, suspects: Sequence[Finding]) -> list[Finding]:
    if not evidence.stats.is_compared:
        return []

    def is_open(row: Row) -> bool:
        return not row.image_difference and not _is_proved(evidence, row.step)

    patterns = find_patterns(evidence.stats, evidence.rises, is_open)
    named = _named_match(patterns.matches, bool(suspects), _MOST if patterns.large_gap else 0)
    if _is_cleared(evidence) and not (named and patterns.matches[0].pattern.in_any_row):
        return []
    if named:
        return [named]
    if not patterns.large_gap:
        return []
    words = " ".join([*(f"{rise}." for rise in evidence.rises[:1]), patterns.large_gap])
    unknown = Finding(UNKNOWN, "unknown", 1, words, _NEEDS_MODEL)
    return [_with_suspects(unknown, [*suspects, *(match.finding for match in patterns.matches)])]


def _is_cleared(evidence: Evidence) -> bool:
    """Returns whether an experiment found nothing in a step whose gap is much like the worst."""
    live = evidence.live
    if live and live.split and not live.untested and live.step in suspect_steps(evidence.stats, evidence.rises):
        return True
    worst = max((gap for _, _, gap in evidence.stats.by_step.means().values()), default=0.0)
    return evidence.experiment is not None and worst <= _WORSE_STEP * evidence.experiment.gap


def _remaining_gap(evidence: Evidence, suspects: Sequence[Finding]) -> list[Finding]:
    """Returns None only if the gap is small at every step, and never rises."""
    excess, k3 = _excess(evidence)
    rises = evidence.rises
    if not rises and not excess:
        return _hidden_by_lag(evidence)
    words = ", and ".join(map(str, [*rises[:1], *filter(None, [excess])])) + "."
    severity: Severity = "suspicion" if rises else "gap"
    if any(rise.after > thresholds.RISE_FAULT_SHARE * thresholds.alarm_k3(evidence.info) for rise in rises):
        severity = "fault"
    explained = evidence.lost_updates or (None if rises else precision.declared(evidence.info, k3, words))
    if explained:
        return [replace(explained, severity=severity)]
    if evidence.experiment:
        words += " Rescoring found no side further from the model than its own rounding."
    fix = AFTER_EXPERIMENTS if evidence.experiment else _NEEDS_MODEL
    return [_with_suspects(Finding(UNKNOWN, "unknown", 1, words, fix, severity=severity), suspects)]


def _excess(evidence: Evidence) -> tuple[str | None, float]:
    """Returns where k3 is beyond the limit, in words, and that k3."""
    limit = evidence.limit
    if limit is None:
        return None, 0.0
    steps = evidence.stats.by_step.means().values()
    k3 = sum(count * k3 for count, k3, _ in steps) / max(sum(count for count, _, _ in steps), 1)
    if k3 > limit.k3:
        return f"k3 is {k3:.2g}, above {limit}", k3
    for step, level in [*evidence.stats.by_step.levels().items(), *evidence.levels.items()]:
        if step >= 0 and level.kl.tokens >= thresholds.FEW_TOKENS and level.kl.k3 > limit.k3:
            return f"k3 is {level.kl.k3:.2g} at step {step}, above {limit}", level.kl.k3
    if evidence.live and not evidence.stats.is_compared and evidence.live.k3 > limit.k3:
        return f"k3 is {evidence.live.k3:.2g} at step {evidence.live.step}, above {limit}", evidence.live.k3
    return None, k3


def _hidden_by_lag(evidence: Evidence) -> list[Finding]:
    """Lag excuses a large gap only while some tokens of the current weights show that the engine is sound."""
    stats = evidence.stats
    if evidence.limit is None or not stats.lagging:
        return []
    steps = sorted(stats.steps)
    k3 = stats.metrics.get("tim/k3", 0.0)
    if k3 <= evidence.limit.k3 or stats.by_step.means().keys() & steps[len(steps) // 2 :]:
        return []
    words = (
        f"k3 is {k3:.2g}, above {evidence.limit}. Lag may explain it, but cannot be distinguished from a fault: in "
        "the later half of the capture, every token is declared to come from older weights."
    )
    fix = "Capture a few steps of a synchronous run with the same engine, or measure the engine with `tim probe --url`."
    return [Finding(UNKNOWN, "unknown", 1, words, fix, severity="gap")]


def _with_suspects(unknown: Finding, suspects: Iterable[Finding]) -> Finding:
    first: dict[str, Finding] = {}
    for suspect in suspects:
        first.setdefault(suspect.cause, suspect)
    leads = [f"Suspect, not shown: {cause}. {suspect.evidence}" for cause, suspect in first.items()]
    return replace(unknown, evidence=" ".join([unknown.evidence, *leads]), suspects=tuple(first))


def _with_defects(stats: CaptureStats, findings: list[Finding]) -> list[Finding]:
    """No experiment can overturn a defect. The other findings' shares are of the gap that defects leave."""
    rest = 1 - sum(found.gap for found in stats.defects.values()) / max(stats.gap, TINY)
    is_shifted = any(finding.cause == token_shift.NAME for finding in findings)
    defects = []
    for finding, found in zip(find_defects(stats), stats.defects.values(), strict=True):
        is_slight = found.tokens <= _EDGE_TOKENS * found.rows or 0 < found.gap < stats.gap * _EDGE_SHARE
        if is_shifted and is_slight:  # a shift leaves padding at a row's edge
            continue
        is_rare = finding.cause == non_finite.NAME and finding.share <= thresholds.NON_FINITE_SHARE
        defects.append(replace(finding, severity="gap") if is_rare else finding)
    return [*defects, *(replace(finding, share=finding.share * rest) for finding in findings)]


def _is_superseded(incident: Incident, findings: Sequence[Finding], evidence: Evidence) -> bool:
    """What the run recorded stands, unless stronger evidence from one of its steps says more."""
    steps = [found.step for found in (evidence.live, evidence.experiment) if found]
    if incident.finding.basis == "proof":
        return True  # it is among the findings
    if not incident.finding.is_named and any(finding.basis != "proof" and finding.share for finding in findings):
        return any(map(incident.covers, [*steps, *evidence.stats.steps])) or bool(evidence.rises)
    is_outranked = any(finding.is_named and strength(incident.finding) < strength(finding) < 0 for finding in findings)
    return is_outranked and any(map(incident.covers, steps))


def _strongest(findings: Iterable[Finding]) -> list[Finding]:
    """Returns one finding for each cause and side. A side that is not known adds nothing to one that is."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: (-strength(finding), finding.side == "unknown")):
        same = (known for known in kept if known.cause == finding.cause and finding.side in (known.side, "unknown"))
        known = next(same, None)
        if known is None:
            kept.append(finding)
        elif finding.basis == "rescoring" and finding.is_named:  # it can add the checkpoint or the value
            evidence = f"{known.evidence} {finding.evidence}"
            kept[kept.index(known)] = replace(known, evidence=evidence, setting=known.setting or finding.setting)
    return kept


def _advised(finding: Finding, evidence: Evidence) -> Finding:
    """For a gap with no fault in it, the order of events or the split says what to do."""
    live = evidence.live
    if finding.is_named or finding.tested:
        return finding
    if evidence.timeline.mismatch == "followed":
        fix = f"The run turned at step {evidence.timeline.turned_at}, before the gap opened. Look there first."
        return replace(finding, fix=fix)
    if not live or not live.split or live.findings:
        return finding
    part = live.split[0]
    fix = (
        f"The live diagnosis of step {live.step} found no fault. The largest part of its k3, {live.share(part):.0%}, "
        f"is {part.source}. With {part.fix}, expect a k3 of {part.expected:.2g}."
    )
    return replace(finding, fix=fix)
