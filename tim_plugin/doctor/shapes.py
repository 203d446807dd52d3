"""What the two sides' log-probs reveal with no model."""

from collections.abc import Iterable, Sequence
from types import ModuleType

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor import hypotheses
from tim_plugin.doctor.hypotheses import (
    precision,
    stale_prefix_cache,
    stale_weights,
    temperature,
    token_shift,
    truncated_sampling,
)
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.survey import Survey, current_tokens, step_of
from tim_plugin.doctor.table import Means, Table, noise_k3

_MOST_TOKENS = 1 << 18  # enough for any pattern, and quick to search
_BULK = 0.9
_SECOND_STEP = 2  # the first whose weights have been updated


def certain_findings(survey: Survey) -> list[Finding]:
    """Defects and declared versions, which no experiment can overturn."""
    findings = []
    for (cause, side), found in survey.defects.items():
        hypothesis = next(each for each in hypotheses.DEFECTS if cause == each.CAUSE)
        evidence = (
            f"{found.tokens} of {survey.sampled} sampled tokens, in {found.rows} rows, have log-probs from the {side} "
            f"that are {hypothesis.WHAT}. The first: {found.row.where}, token {found.position}."
        )
        # An infinite gap has no share, so tokens are counted instead.
        share = found.gap / survey.gap if found.gap else found.tokens / survey.sampled
        findings.append(Finding(cause, side, share, evidence, hypothesis.FIX[side]))
    stuck = stale_weights.from_versions(survey.least_lag, survey.sample[0].max_lag)
    return [stuck, *findings] if stuck else findings


def suspect_steps(survey: Survey) -> set[int]:
    limit, steps = noise_k3(survey.sample[:1]), survey.by_step.means()
    large = {step for step, (_, k3, _) in steps.items() if k3 > limit}
    raised = {step for jump in survey.jumps for step in steps if jump.step <= step <= jump.last_step}
    # A small jump is not to draw attention from the steps that are far off.
    return large.union(stale_weights.parted(steps, limit)) or raised


def examined(survey: Survey) -> Sequence[Row]:
    """The sample in which patterns are sought."""
    steps = suspect_steps(survey)
    return _limited([row for row in survey.sample if step_of(row) in steps] or survey.sample)


def from_shape(survey: Survey, history: Means | None = None) -> Finding | None:
    """The likeliest cause of the gap between tokens that are sound, or None if it looks like rounding.

    `history` stands in for the survey's own profile of steps.
    """
    rows = examined(survey)
    sound = survey.sound_tokens(rows)
    # Lag cannot pass for a shift, so that is looked for among all tokens.
    if sound.is_large and (shift := token_shift.from_shape(sound)):
        return shift
    if not sound.is_large and (shift := _shifted_rows(survey, [*survey.worst, *rows])):
        return shift
    table = sound.where(sound.lag == 0)
    onset = stale_weights.from_steps(history or survey.by_step.means(), noise_k3(rows))
    if all(row.is_verified for row in rows):  # then the weights are not stale, whatever the history looks like
        if (onset or table.is_large) and (cause := _since_first_update(survey, table)):
            return cause
        onset = None
    if not table.is_large and survey.broken:
        table = current_tokens(_limited(survey.broken))
    elif not table.is_large and not onset:
        return first_match(_distortions(rows[0]), table)
    # Training sharpens a policy, so weights that fall behind can look like a temperature.
    return first_match(hypotheses.PLACES, table) or onset or first_match(hypotheses.PATTERNS, table) or unknown(table)


def _distortions(row: Row) -> Sequence[ModuleType]:
    """Quantised weights make a policy sharper or flatter by themselves, which looks like a sampling setting."""
    if not row.quantization:
        return hypotheses.DISTORTIONS
    return (truncated_sampling, temperature) if row.divisor != 1 else (truncated_sampling,)


def _shifted_rows(survey: Survey, rows: Sequence[Row]) -> Finding | None:
    """A few rows barely move the mean of a large batch, least of all where most tokens are certain."""
    return token_shift.from_shape(survey.sound_tokens(_limited(list(dict.fromkeys(rows)))), in_few_rows=True)


def _since_first_update(survey: Survey, table: Table) -> Finding | None:
    if not survey.jumps or survey.jumps[0].step > _SECOND_STEP:
        return None
    return first_match([stale_prefix_cache], table) or precision.from_first_update(survey.jumps[0])


def first_match(candidates: Iterable[ModuleType], table: Table) -> Finding | None:
    return next(filter(None, (each.from_shape(table) for each in candidates)), None) if len(table) else None


def unknown(table: Table, side: Side = "unknown", share: float = 1.0, tested: bool = False) -> Finding:
    means = np.sort(table.row_sums(table.gap))[::-1]
    holding = int(np.searchsorted(means.cumsum(), _BULK * means.sum())) + 1
    evidence = (
        f"k3 is {table.k3.mean():.2g} and mean |d| {table.gap.mean():.2g}, more than rounding explains, with "
        f"{_BULK:.0%} of the gap in {holding} of {np.count_nonzero(table.row_sums())} rows examined. "
        f"No {'experiment reproduces' if tested else 'known pattern fits'} it. "
        f"The worst row is {table.rows[int(table.row_sums(table.gap).argmax())].where}."
    )
    return Finding("unknown", side, share, evidence, next_steps(tested), tested)


def next_steps(tested: bool) -> str:
    """For a gap with no known cause."""
    if tested:
        return (
            "Look at the worst trajectories with --html, and at any code that handles log-probs after the model. "
            "`tim probe` measures what the float32 head, float16 and routing replay would each remove."
        )
    return "Run tim doctor with --model set to the checkpoint of that step, and --earlier to the one before."


def _limited(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[: int(np.searchsorted(np.cumsum([len(row.mask) for row in rows]), _MOST_TOKENS)) + 1]
