"""Diagnosis with a model: which side departs from it, and which changes reproduce that side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor import hypotheses, shapes
from tim_plugin.doctor.hypotheses import (
    dropout,
    logits_processor,
    precision,
    stale_prefix_cache,
    stale_weights,
    wrong_weights,
)
from tim_plugin.doctor.levels import Level
from tim_plugin.doctor.rescore.lab import Lab, max_positions, require_vocabulary, vocabulary
from tim_plugin.doctor.rescore.rounding import NO_GAP, Rounding
from tim_plugin.doctor.rescore.search import Fit, explain
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.survey import Survey, blocks, current_tokens, step_of
from tim_plugin.doctor.table import Table, is_finite, k3_of
from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model
from tim_plugin.log import progress

# What one rescoring may cost: logits kept, and parameters times tokens. Each has a floor and a ceiling in tokens.
_LOGITS, _WORK = 16e6, 6e10
_SCORED_TOKENS, _RUN_TOKENS = (256, 2048), (768, 16384)
_LEAST_ROWS, _MOST_ROWS, _LOOKED_AT, _MOST_STEPS = 6, 16, 256, 16
# A side matches the model within this many times the measured noise.
_TOLERANCE = 2.5
# A change has to help by this many standard errors.
_STEADY = 4
# A gap that nothing explains gets more room below this k3, which published healthy runs come near.
_ORDINARY_K3, _WIDE_TOLERANCE = 1e-3, 10
_LOST_SHARE = 0.3  # of the gap: the rounding of the weights is its cause if it explains this much
_WORTH_COSTLY = 1.25  # times the noise: a side that is any nearer leaves a forward pass nothing to explain
_ASTRAY_SHARE = 0.25  # of the gap: a side that is any nearer to the model cannot be its cause
_ALL_BUT = 0.05  # changes that leave only this share of the gap are no luck, however few tokens they move
# To be reported, a change must gain more than each of these shares, the last two being alternatives.
_OF_REST, _OF_GAP, _OF_NOISE, _OF_SMALL_GAP = 0.12, 0.02, 1.5, 0.15
_ENGINE_HANDICAP = 2  # a stale engine matches a checkpoint at every later step too, so the trainer counts for more
_ONSET, _LEAD_IN = 3, 4  # a row goes wrong at a third of its worst gap, and a quarter of the window lies before that


@dataclass
class Outcome:
    """`findings` is None where the model says nothing about the capture. `gap` is the mean |d| that was examined.

    `rounding_k3` is what 16-bit arithmetic gives. `lost_updates` is the cause, should the gap be too large to pass.
    """

    findings: list[Finding] | None
    notes: list[str] = field(default_factory=list)
    gap: float = 0.0
    rounding_k3: float = 0.0
    lost_updates: Finding | None = None
    lacks_routes: bool = False


def with_trainer(survey: Survey, model: Model) -> list[Row]:
    """Some rows of a capture that has only the engine's log-probs, with the model's in the trainer's place."""
    rows = _of_best_step(survey, model, set())
    if not rows:
        raise TimError("no sampled token has a finite log-prob and a context that --model can score")
    lab = Lab(model, {}, _select(rows, model))
    filled = []
    for index, row in enumerate(lab.rows):
        mask, trainer, own = np.zeros_like(row.mask), np.zeros_like(row.rollout), lab.table.row == index
        mask[lab.table.position[own]], trainer[lab.table.position[own]] = True, lab.scores()[own]
        filled.append(replace(row, mask=mask, trainer=trainer))
    return filled


def experiment(survey: Survey, model: Model, earlier: Mapping[str, Model]) -> Outcome:
    rows = _of_best_step(survey, model, shapes.suspect_steps(survey))
    if not rows:
        unfit = "Each token is from older weights, lacks a real log-prob or is outside the model's context"
        return Outcome(None, [f"{unfit}, so --model was not used."])
    # In a capture that was thinned out, the rows with routes are rescored best. A broken row needs none to show it.
    if not any(row.routes_omitted for row in rows if row in survey.broken):
        rows = [row for row in rows if not row.routes_omitted] or rows
    lab = Lab(model, earlier, _select(rows, model))
    table, rounding = lab.table, Rounding(lab)
    gap, noise = float(table.gap.mean()), rounding.noise

    def fitted(values: Array, other: Array, verified: bool) -> Fit:
        fit = Fit(lab, values).rebased(rounding.bases)
        costly = gap > noise and fit.distance() > _WORTH_COSTLY * noise
        costly |= gap > NO_GAP and _level(fit).exceeds(rounding.usual(values, other))
        # Beside a side in more bits the other may have them too, and then a fault can be as small as this noise.
        costly |= gap > NO_GAP and rounding.is_fine(other)
        cheap = [each for each in hypotheses.CHEAP if not (verified and each is stale_weights)]
        return explain(fit, cheap, hypotheses.COSTLY * costly, noise).rebased(rounding.bases)

    fits: dict[Side, Fit] = {
        "engine": fitted(table.rollout, table.trainer, all(row.is_verified for row in lab.rows)),
        "trainer": fitted(table.trainer, table.rollout, False),
    }
    astray = [side for side, fit in fits.items() if fit.distance() > max(_TOLERANCE * noise, _ASTRAY_SHARE * gap)]
    step = "" if lab.settings.step is None else f" of step {lab.settings.step}"
    distances = " and ".join(f"{Fit(lab, fit.target).distance():.2g} from the {side}" for side, fit in fits.items())
    notes = [
        f"Rescored {len(table)} tokens in {len(lab.rows)} rows{step}. By mean |d| the model is {distances}; "
        f"bfloat16 rounding moves it by {noise:.2g}."
    ]
    if len(astray) == 2:
        notes.append(
            "Neither side matches --model, so this reports only what the capture shows. "
            "Pass the checkpoint that the trainer held at that step."
        )
        return Outcome(None, notes)
    findings = explained(lab, fits, noise)
    whole = current_tokens(rows[:_LOOKED_AT])
    tolerance = _TOLERANCE if table.k3.mean() > _ORDINARY_K3 else _WIDE_TOLERANCE
    if astray and gap > tolerance * noise and not fits[astray[0]].rounds():
        share = 1 - sum(finding.share for finding in findings)
        findings.append(_unexplained(fits[astray[0]], astray[0], share, noise, whole))
    usual: dict[Side, Level] = {
        "engine": rounding.usual(table.rollout, table.trainer),
        "trainer": rounding.usual(table.trainer, table.rollout),
    }
    if not findings and (beyond := _beyond_rounding(fits, usual)):
        findings.append(beyond)
    rounding_k3, lacks_routes = sum(each.k3 for each in usual.values()), any(row.routes_omitted for row in lab.rows)
    return Outcome(findings, notes, gap, rounding_k3, _lost_updates(lab, fits), lacks_routes)


def _level(fit: Fit) -> Level:
    return Level.of(k3_of(fit.scores() - fit.target))


def _beyond_rounding(fits: Mapping[Side, Fit], usual: Mapping[Side, Level]) -> Finding | None:
    """A gap too small to tell its cause by, which is still more than this model's arithmetic gives."""
    shared = fits["engine"].changes.keys() & fits["trainer"].changes.keys()
    fits = {side: replace(fit, changes={key: fit.changes[key] for key in shared}) for side, fit in fits.items()}
    engine, trainer = (fit.target - fit.scores() for fit in fits.values())
    gap, most = Level.of(k3_of(trainer - engine)), max(usual.values(), key=lambda level: level.k3)
    sides = [side for side, fit in fits.items() if _level(fit).exceeds(usual[side])]
    # Both sides are off if the checkpoint is not quite theirs, and then only the gap between them counts.
    if not sides or not gap.exceeds(most.times(len(sides))):
        return None
    side: Side = sides[0] if len(sides) == 1 else "unknown"
    evidence = (
        f"k3 is {gap.k3:.2g} on the rescored tokens, where this model's rounding gives about "
        f"{sum(level.k3 for level in usual.values()):.2g}. No experiment reproduces it."
    )
    return Finding("unknown", side, 1, evidence, shapes.next_steps(True), tested=True)


def _lost_updates(lab: Lab, fits: Mapping[Side, Fit]) -> Finding | None:
    """One side holds the weights in bfloat16, and the other in more bits."""
    engine, trainer = fits["engine"].base, fits["trainer"].base
    gap, left = lab.table.gap.mean(), np.abs(lab.table.d - (lab.scores(trainer) - lab.scores(engine))).mean()
    if left >= (1 - _LOST_SHARE) * gap:
        return None
    side: Side = "engine" if engine else "trainer"
    evidence = (
        f"The {side} holds the weights rounded to bfloat16 and the other side does not, so small updates reach only "
        f"one of them. With that rounding, mean |d| falls from {gap:.2g} to {left:.2g}."
    )
    return Finding(precision.CAUSE, side, 1 - left / gap, evidence, precision.FIX_ROUNDING, tested=True)


def explained(lab: Lab, fits: Mapping[Side, Fit], noise: float) -> list[Finding]:
    """The changes that set the two sides apart. One that both sides share is no mismatch."""
    table, engine, trainer = lab.table, fits["engine"], fits["trainer"]

    def left(engine: Fit, trainer: Fit) -> Array:
        return np.abs(table.d - (trainer.scores() - engine.scores()))

    gap, rest = float(table.gap.mean()), left(engine, trainer)
    if gap < NO_GAP or rest.mean() >= gap:
        return []
    worth, least_gain = {}, max(_OF_REST * rest.mean(), _OF_GAP * gap, min(_OF_NOISE * noise, _OF_SMALL_GAP * gap))
    for hypothesis in filter(None, {**engine.changes, **trainer.changes}):
        gains = left(engine.without(hypothesis), trainer.without(hypothesis)) - rest
        # By luck, a change may flip one near-tie the way that rounding did, which helps a few tokens a lot.
        is_steady = gains.mean() > _STEADY * gains.std() / np.sqrt(len(gains)) or rest.mean() < _ALL_BUT * gap
        if is_steady and gains.mean() > least_gain:
            worth[hypothesis] = gains.mean()
    findings = []
    for hypothesis, value in worth.items():
        effects = {side: np.abs(fit.scores() - fit.without(hypothesis).scores()).mean() for side, fit in fits.items()}
        side = max(effects, key=effects.__getitem__)
        fit = fits[side]
        changes = Counter(filter(None, fit.changes[hypothesis]))
        when, fix = changes.most_common(1)[0][0].describe(lab, side)
        some = f", in {changes.total()} of {len(lab.rows)} rows" if changes.total() < len(lab.rows) else ""
        evidence = (
            f"The model reproduces the {side}'s log-probs when {when}{some}: mean |d| falls from "
            f"{fit.without(hypothesis).distance():.2g} to {fit.distance():.2g}."
        )
        share = (1 - rest.mean() / gap) * value / sum(worth.values())
        findings.append(Finding(hypothesis.CAUSE, side, share, evidence, fix, tested=True))
    return findings


def _unexplained(fit: Fit, side: Side, share: float, noise: float, whole: Table) -> Finding:
    row = fit.lab.settings
    is_verified = all(each.is_verified for each in fit.lab.rows)
    is_updated = (row.trainer_version if row.trainer_version is not None else step_of(row) - 1) > 0
    may_have_moved = is_updated and not is_verified
    if side == "trainer" and (found := dropout.from_noise(fit.lab, fit.target, whole, share, may_have_moved)):
        return found
    if fit.changes:
        whole = replace(fit.lab.table, rollout=fit.target, trainer=fit.scores())
    patterns = hypotheses.PLACES + (stale_prefix_cache,) * (side == "engine")
    if (found := shapes.first_match(patterns, whole)) and (found.cause, side) != (dropout.CAUSE, "engine"):
        return replace(found, side=side, share=found.share * share)
    if found := logits_processor.from_excess(fit.target - fit.scores(), side, share):
        return found
    if not wrong_weights.is_a_policy(whole):
        return shapes.unknown(whole, side, share, tested=True)
    if side == "engine" and row.quantization:
        evidence = f"The trainer matches the model, and the engine, which runs in {row.quantization!r}, does not."
        return Finding(precision.CAUSE, side, share, evidence, precision.FIX)
    if is_verified and side == "engine":
        return shapes.unknown(whole, side, share, tested=True)
    if is_verified:
        evidence = (
            "The engine matches --model and the guard verified its weights, but the trainer is off by a mean |d| of "
            f"{fit.distance():.2g}. No experiment reproduces it."
        )
        fix = "Check the trainer for dropout. If it computes in float32, pass a checkpoint that was saved in float32."
        return Finding("unknown", side, share, evidence, fix, tested=True)
    if side == "trainer" and is_updated:
        evidence = (
            f"The engine matches --model, and the trainer has moved away from it (mean |d| {fit.distance():.2g}). "
            "If that checkpoint is older than this step, the engine still holds it; if not, the trainer is at fault, "
            "as with dropout."
        )
        return Finding(stale_weights.CAUSE, "engine", share, evidence, stale_weights.FIX, tested=True)
    return wrong_weights.by_elimination(side, share, fit.distance(), noise)


def _of_best_step(survey: Survey, model: Model, suspects: set[int]) -> list[Row]:
    """The rows of the step that the model is nearest to: the worst few, and then any."""
    by_step: dict[int, list[Row]] = {}
    for row in dict.fromkeys([*survey.broken[: _MOST_ROWS // 2], *survey.sample]):
        if (not suspects or step_of(row) in suspects) and (row.trainer is not None) == survey.is_compared:
            by_step.setdefault(step_of(row), []).append(row)
    for step, rows in by_step.items():
        by_step[step] = [block[index] for block in blocks(rows) for index in np.unique(_scorable(block, model).row)]
    steps = sorted(step for step, rows in by_step.items() if rows)
    if len(steps) <= 1:
        return by_step[steps[0]] if steps else []

    def distance(step: int) -> float:
        lab = Lab(model, {}, _select(by_step[step][:2], model))
        engine, trainer = (np.abs(side - lab.scores()).mean() for side in (lab.table.rollout, lab.table.trainer))
        return float(np.fmin(trainer, _ENGINE_HANDICAP * engine))

    spaced = np.unique(np.linspace(0, len(steps) - 1, _MOST_STEPS).round().astype(int))
    nearest = min(progress(spaced, "Finding the model's step", "step"), key=lambda index: distance(steps[index]))
    reach = min(len(steps) // _MOST_STEPS, _MOST_STEPS)
    around = steps[max(nearest - reach, 0) : nearest + reach + 1]
    return by_step[min(around, key=distance) if reach else steps[nearest]]


def _scorable(rows: Sequence[Row], model: Model) -> Table:
    """The tokens that are worth rescoring. Either every row has the trainer's log-probs, or none."""
    table = Table.of(rows) if rows[0].trainer is None else current_tokens(rows)
    has_context = (table.position > 0) & (table.position < max_positions(model))
    return table.where(has_context & is_finite(table.rollout) & (table.lag == 0))


def _select(rows: Sequence[Row], model: Model) -> Table:
    """As many of the first rows' tokens as one rescoring can afford."""
    room = np.clip(_WORK / model.num_parameters(), *_RUN_TOKENS)
    sampling = [(row.temperature, row.top_p, row.top_k) for row in rows[:_LOOKED_AT]]
    rows = [row for row, each in zip(rows, sampling, strict=False) if each == sampling[0]][:_MOST_ROWS]
    rows = rows[: max(_LEAST_ROWS, int(np.searchsorted(np.cumsum([len(row.mask) for row in rows]), room)))]
    require_vocabulary(model, rows)
    table = _scorable(rows, model)
    return around_onsets(table, token_budget(vocabulary(model)) // len(rows))


def token_budget(vocab_size: int | None) -> int:
    """How many tokens' logits may be held at a time. The fewest, if the vocabulary's size is not known."""
    return int(np.clip(_LOGITS / (vocab_size or _LOGITS), *_SCORED_TOKENS))


def around_onsets(table: Table, each: int) -> Table:
    """That many tokens of each row, from a little before where its gap opens."""
    keep = np.zeros(len(table), bool)
    for index in range(len(table.rows)):
        own = np.flatnonzero(table.row == index)
        # A window from just before the row goes wrong, since all that follows it need not be run.
        gaps = np.nan_to_num(table.gap[own])
        start = max(min(int((gaps >= gaps.max() / _ONSET).argmax()) - each // _LEAD_IN, len(own) - each), 0)
        keep[own[start : start + each]] = True
    return table.where(keep)
