"""Which step, rows and tokens of a capture are rescored."""

from collections.abc import Sequence

import numpy as np

from tim_plugin.doctor.evidence.captures import CaptureStats, blocks, current_tokens
from tim_plugin.doctor.rescore.scorer import (
    Reference,
    Scorer,
    around_onsets,
    max_positions,
    require_vocabulary,
    token_budget,
    vocabulary,
)
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.table import Table, is_finite
from tim_plugin.hf.types import Model
from tim_plugin.log import progress

# What one rescoring may cost, in parameters times tokens, with a floor and a ceiling in tokens.
_WORK = 6e10
_RUN_TOKENS = (768, 16384)
_LEAST_ROWS = 6
_MOST_ROWS = 16
LOOKED_AT = 256  # rows
_MOST_STEPS = 16
_ENGINE_HANDICAP = 2  # a stale engine matches a checkpoint at every later step too, so the trainer counts for more


def rows_by_step(
    stats: CaptureStats, reference: Reference, steps: set[int], blind: bool = False
) -> dict[int, list[Row]]:
    """Returns the rows that can be rescored: the worst few, and then any. No `steps` is all of them.

    With `blind`, it is those that lack their images.
    """
    model = reference.model
    by_step: dict[int, list[Row]] = {}
    for row in dict.fromkeys([*stats.broken[: _MOST_ROWS // 2], *stats.sample]):
        is_wanted = (not steps or row.step_key in steps) and reference.lacks_media(row) == blind
        if is_wanted and (row.trainer is not None) == stats.is_compared:
            by_step.setdefault(row.step_key, []).append(row)
    for step, rows in by_step.items():
        by_step[step] = [block[index] for block in blocks(rows) for index in np.unique(_scorable(block, model).row)]
    return {step: rows for step, rows in by_step.items() if rows}


def rows_of_nearest_step(stats: CaptureStats, reference: Reference, among: set[int], blind: bool = False) -> list[Row]:
    by_step = rows_by_step(stats, reference, among, blind)
    steps = sorted(by_step)
    if len(steps) <= 1:
        return by_step[steps[0]] if steps else []

    def distance(step: int) -> float:
        scorer = Scorer(reference, select(by_step[step][:2], reference.model))
        engine = np.abs(scorer.table.rollout - scorer.scores()).mean()
        trainer = np.abs(scorer.table.trainer - scorer.scores()).mean()
        return float(np.fmin(trainer, _ENGINE_HANDICAP * engine))

    spaced = np.unique(np.linspace(0, len(steps) - 1, _MOST_STEPS).round().astype(int))
    nearest = min(progress(spaced, "Finding the model's step", "step"), key=lambda index: distance(steps[index]))
    reach = min(len(steps) // _MOST_STEPS, _MOST_STEPS)
    around = steps[max(nearest - reach, 0) : nearest + reach + 1]
    return by_step[min(around, key=distance) if reach else steps[nearest]]


def select(rows: Sequence[Row], model: Model) -> Table:
    """Returns as many of the first rows' tokens as one rescoring can afford.

    All were sampled with the same settings.
    """
    room = np.clip(_WORK / model.num_parameters(), *_RUN_TOKENS)
    rows = [row for row in rows[:LOOKED_AT] if row.info == rows[0].info][:_MOST_ROWS]
    fitting = int(np.searchsorted(np.cumsum([len(row.mask) for row in rows]), room))
    rows = rows[: max(_LEAST_ROWS, fitting)]
    require_vocabulary(model, rows)
    return around_onsets(_scorable(rows, model), token_budget(vocabulary(model)) // len(rows))


def _scorable(rows: Sequence[Row], model: Model) -> Table:
    """Returns the tokens that are worth rescoring. Either every row has the trainer's log-probs, or none."""
    table = Table.of(rows) if rows[0].trainer is None else current_tokens(rows)
    has_context = (table.position > 0) & (table.position < max_positions(model))
    return table.where(has_context & is_finite(table.rollout) & (table.lag == 0))
