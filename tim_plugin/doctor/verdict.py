"""Whether a gap that no pattern or experiment has claimed is healthy, and what that verdict rests on."""

from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import Finding
from tim_plugin.doctor import shapes
from tim_plugin.doctor.experiment import Outcome
from tim_plugin.doctor.hypotheses import precision
from tim_plugin.doctor.limits import Limit
from tim_plugin.doctor.survey import Survey

# Below this, a k3 is uncertain by a sixth or more, and says little by itself.
_FEW_TOKENS = 150


def remaining_gap(survey: Survey, limit: Limit, outcome: Outcome | None) -> Finding | None:
    """None only if the gap is small at every step, and never jumps."""
    excess = _excess(survey, limit)
    reasons = [*survey.jumps[:1], *filter(None, [excess])]
    if not reasons:
        return _hidden_by_lag(survey, limit)
    evidence = ", and ".join(map(str, reasons)) + "."
    if outcome and outcome.lost_updates:
        return outcome.lost_updates
    scheme = next((row.quantization for row in survey.sample if row.quantization), None)
    if scheme and not survey.jumps:
        return precision.from_quantization(scheme, evidence)
    if outcome is None or outcome.findings is None:
        return Finding("unknown", "unknown", 1, f"{evidence} No known pattern fits it.", shapes.next_steps(False))
    evidence += f" No experiment reproduces it. With this model, bfloat16 alone gives up to {outcome.rounding_k3:.2g}."
    return Finding("unknown", "unknown", 1, evidence, shapes.next_steps(True))


def _excess(survey: Survey, limit: Limit) -> str | None:
    steps = survey.by_step.means()
    tokens = sum(count for count, _, _ in steps.values())
    if (k3 := sum(count * k3 for count, k3, _ in steps.values()) / max(tokens, 1)) > limit.k3:
        return f"k3 is {k3:.2g}, above {limit}"
    for step, level in survey.by_step.levels().items():
        if step >= 0 and level.tokens >= _FEW_TOKENS and level.k3 > limit.k3:
            return f"k3 is {steps[step][1]:.2g} at step {step}, above {limit}"
    return None


def _hidden_by_lag(survey: Survey, limit: Limit) -> Finding | None:
    """Lag excuses a large gap only while some tokens of the current weights show that the engine is sound."""
    steps, k3 = sorted(survey.steps), survey.metrics.get("tim/k3", 0.0)
    if k3 <= limit.k3 or not survey.lagging or survey.by_step.means().keys() & steps[len(steps) // 2 :]:
        return None
    evidence = (
        f"k3 is {k3:.2g}, above {limit}. Lag may explain it, but cannot be told from a fault: in the later half of the "
        "capture, every token is declared to come from older weights."
    )
    fix = "Capture a few steps of a synchronous run with the same engine, or measure the engine with `tim probe --url`."
    return Finding("unknown", "unknown", 1, evidence, fix)


def untested(
    survey: Survey, outcome: Outcome | None, has_earlier: bool, live: LiveDiagnosis | None = None
) -> list[str]:
    """What this capture and these models could not show, and why."""
    gaps, tokens = [], int(survey.sums.get("sampled", 0))
    if live:
        gaps += [f"in the live diagnosis, {each}" for each in live.untested]
    elif outcome is None or outcome.findings is None:
        lacking = "--model" if outcome is None else "a --model that one side matches"
        gaps.append(f"weights, positions, routes and precision, and this model's own rounding: they need {lacking}")
    elif not has_earlier:
        gaps.append("whether a side or its prefix cache holds an older checkpoint: that needs --earlier")
    if outcome and outcome.lacks_routes:
        gaps.append("the routes: the capture had no room for those of the rescored rows (tim.capture.step_bytes)")
    if sum(step >= 0 for step in survey.by_step.means()) <= 1:
        gaps.append("jumps: they need two steps with tokens of the current weights")
    if not any(row.is_verified for row in survey.sample):
        gaps.append("the weight sync: the capture has no record that the guard verified it")
    if survey.lagging:
        gaps.append(
            f"the {survey.lagging / survey.sums['tokens']:.0%} of the tokens that are declared to come from older "
            "weights, except for shifts, filler and non-finite values"
        )
    if tokens < survey.sampled:
        gaps.append(f"the gap on {survey.sampled - tokens} tokens: they have no trainer_log_probs")
    if 0 < tokens < _FEW_TOKENS:
        gaps.append(f"any weak fault: {tokens} tokens are too few")
    return gaps
