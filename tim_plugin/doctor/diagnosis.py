"""From a survey to a verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import Finding, ranked
from tim_plugin.doctor import shapes
from tim_plugin.doctor.experiment import experiment, with_trainer
from tim_plugin.doctor.limits import Limit, healthy_limit
from tim_plugin.doctor.survey import Survey
from tim_plugin.doctor.table import TINY
from tim_plugin.doctor.verdict import remaining_gap, untested
from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model

# k3 in arXiv 2510.11370.
REFERENCES = {"a dense model in bf16": 6e-4, "a MoE with routing replay": 7.5e-4, "an unstable MoE": 1.5e-3}
_JUMPS_SHOWN = 3
_WORSE_STEP = 3  # a step with this many times the rescored step's gap has a fault that the experiment did not see
_EDGE_TOKENS, _EDGE_SHARE = 3, 0.05  # the padding that the longest shift leaves in a row, and its share of the gap


@dataclass
class Diagnosis:
    """`findings` has the likeliest cause first. `notes` say what was examined, and `untested` what could not be.

    `live` is the first live diagnosis that found a fault, or else the latest.
    """

    survey: Survey
    findings: list[Finding]
    notes: list[str]
    limit: Limit
    untested: list[str]
    live: LiveDiagnosis | None = None

    @property
    def healthy(self) -> bool:
        return not self.findings

    @property
    def verdict(self) -> str:
        if self.healthy:
            return "Healthy: no sign of a fault in what was tested."
        cause = self.findings[0].cause
        verdict = "A gap that I cannot explain." if cause == "unknown" else f"Mismatch. Likeliest cause: {cause}."
        return " ".join([verdict, *(f"{jump}." for jump in self.survey.jumps[:_JUMPS_SHOWN])])

    def as_json(self) -> dict[str, object]:
        return {
            "healthy": self.healthy,
            "verdict": self.verdict,
            "rows": self.survey.rows,
            "tokens": self.survey.sampled,
            "limit": asdict(self.limit),
            "jumps": [asdict(jump) for jump in self.survey.jumps],
            "metrics": self.survey.metrics,
            "findings": [asdict(finding) for finding in self.findings],
            "notes": self.notes,
            "untested": self.untested,
            "live": asdict(self.live) if self.live else None,
        }


def diagnose(
    survey: Survey, model: Model | None = None, earlier: Mapping[str, Model] | None = None, notes: Iterable[str] = ()
) -> Diagnosis:
    """`model` holds the trainer's weights, and `earlier` older ones by name: all in float32 and evaluation mode."""
    notes = list(notes)
    if not survey.rows:
        raise TimError(" ".join(["the capture holds no trajectory with a sampled token, where mask is 1.", *notes]))
    certain, live = shapes.certain_findings(survey), _telling(survey.diagnoses)
    if not survey.is_compared:
        if model is None and live and live.split:  # of a run that skips the recompute
            limit = healthy_limit(survey.sample)
            findings = ranked([*certain, *_dated(live)]) or _beyond(limit, live)
            return Diagnosis(survey, findings, notes, limit, live.untested, live)
        if model is None and not certain:
            raise TimError(
                f"{survey.sample[0].where}: trainer_log_probs is missing, as in every row, so there is nothing to "
                "compare the engine with. Pass --model, whose log-probs then stand in for the trainer's"
            )
        if model is None or any(finding.share == 1 for finding in certain):
            notes.append("With no trainer_log_probs, only the engine's were checked.")
            return Diagnosis(survey, certain, notes, healthy_limit(survey.sample), untested(survey, None, False))
        survey = Survey.of(with_trainer(survey, model))
        certain = list({each.cause: each for each in [*shapes.certain_findings(survey), *certain]}.values())
        notes.append("The capture has no trainer_log_probs, so --model stands in for the trainer, on a sample.")

    # What the guard read from the engine's weights is better evidence than any pattern.
    fault = next((row.sync_fault for row in survey.sample if row.sync_fault), None)
    shape = fault or shapes.from_shape(survey)
    findings = [shape] if shape else []
    if (searched := len(shapes.examined(survey))) < survey.rows:
        notes.append(f"Patterns were sought in {searched} of the {survey.rows} rows, and in the worst.")
    outcome = None if model is None else experiment(survey, model, earlier or {})
    if outcome:
        notes += outcome.notes
        if outcome.findings is not None:
            findings = _reconcile(outcome.findings, shape, outcome.gap, survey) or ([fault] if fault else [])
    limit = healthy_limit(survey.sample, outcome.rounding_k3 if outcome else 0.0)
    if live:
        findings = _with_live(findings, live, survey)
    if not any(each.share for each in findings) and not certain and (gap := remaining_gap(survey, limit, outcome)):
        findings.append(_advised(gap, live))
    gaps = untested(survey, outcome, bool(earlier), live)
    return Diagnosis(survey, _ranked(certain, findings, survey), notes, limit, gaps, live)


def _telling(diagnoses: Sequence[LiveDiagnosis]) -> LiveDiagnosis | None:
    ordered = sorted(diagnoses, key=lambda each: each.step)
    finished = [each for each in ordered if each.split]
    return next(iter([each for each in ordered if each.causes] or finished[-1:] or ordered[-1:]), None)


def _dated(live: LiveDiagnosis) -> list[Finding]:
    return [
        replace(each, evidence=f"Asked in the live run at step {live.step}. {each.evidence}") for each in live.findings
    ]


def _with_live(findings: list[Finding], live: LiveDiagnosis, survey: Survey) -> list[Finding]:
    """Its experiments outrank a pattern, unless they found nothing in a step that does not show that pattern."""
    shows = live.step in shapes.suspect_steps(survey) and bool(live.split) and not live.untested
    if live.causes or shows:
        findings = [each for each in findings if each.tested and each.cause != "unknown"]
    # Of two with one cause, that from --model stands, since it can also name a checkpoint.
    shown = [each for each in _dated(live) if not any(other.tested and other.cause == each.cause for other in findings)]
    return [*shown, *(each for each in findings if each.cause not in {other.cause for other in shown})]


def _beyond(limit: Limit, live: LiveDiagnosis) -> list[Finding]:
    gap = Finding("unknown", "unknown", 1, f"k3 is {live.k3:.2g} at step {live.step}, above {limit}.", "")
    return [_advised(gap, live)] if live.k3 > limit.k3 else []


def _advised(gap: Finding, live: LiveDiagnosis | None) -> Finding:
    """For a gap with no fault in it, the split says what to turn on."""
    if gap.cause != "unknown" or not live or not live.split or live.causes:
        return gap
    part = live.split[0]
    fix = (
        f"The live diagnosis of step {live.step} found no fault. The largest part of its k3, {live.share(part):.0%}, "
        f"is {part.source}. With {part.fix}, expect a k3 of {part.expected:.2g}."
    )
    return replace(gap, fix=fix)


def _reconcile(tested: list[Finding], shape: Finding | None, gap: float, survey: Survey) -> list[Finding]:
    """Experiments outrank patterns, but they see only one step, and only its current tokens."""
    if any(each.cause == "retokenized" for each in tested):  # a merged token shifts the rest of its row
        shifted = sum(each.share for each in tested if each.cause == "token_shift")
        tested = [each for each in tested if each.cause != "token_shift"]
        tested = [replace(each, share=each.share + shifted * (each.cause == "retokenized")) for each in tested]
    if shape is None:
        return tested
    if not tested:
        worst = max((gap for _, _, gap in survey.by_step.means().values()), default=0.0)
        return [shape] if worst > _WORSE_STEP * gap or shape.cause == "token_shift" else []
    # The history can say more of what the experiment only found by elimination.
    vague = {"stale_weights": ("wrong_weights", "dropout"), "precision": ("unknown",)}.get(shape.cause, ())
    return [replace(shape, share=each.share) if each.cause in vague else each for each in tested]


def _ranked(certain: list[Finding], findings: list[Finding], survey: Survey) -> list[Finding]:
    if any(finding.cause == "token_shift" for finding in findings):  # a shift leaves padding at a row's edge
        edges = {
            key
            for key, found in survey.defects.items()
            if found.tokens <= _EDGE_TOKENS * found.rows or 0 < found.gap < survey.gap * _EDGE_SHARE
        }
        certain = [finding for finding in certain if (finding.cause, finding.side) not in edges]
    # The other findings' shares are of the gap that the filler leaves.
    rest = 1 - sum(found.gap for found in survey.defects.values()) / max(survey.gap, TINY)
    findings = [replace(finding, share=finding.share * rest) for finding in findings]
    return ranked([*certain, *findings])
