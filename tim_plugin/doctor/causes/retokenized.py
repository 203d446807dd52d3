"""The trainer's tokens are not those that the engine saw: text was decoded and encoded again."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Pattern
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import TINY, Table
from tim_plugin.hf.structure import special_ids

NAME = "retokenized"
_FIX = (
    "Pass token ids between the engine and the trainer, and never encode sampled text or earlier turns again. "
    "++tim.token_passthrough=true names the first token that differs."
)
_START = "the start of the prompt"
_PROMPT_END = "the end of the prompt"
_TURN_END = "the end of each turn"
_TURN_START = "the start of each later turn"
_SEPARATORS = 6
# A path may drift this many places, at this cost in |d| for each, and has to remove this share of the gap.
_MOST_SLIP = 4
_SLIP_COST = 1.0
_SLIP_SHARE = 0.5
_SLIP_CAP = 2.0  # on one |d|, or a path would gain by stepping round a single wild token
_SLIP_ROWS = 16
_SLIP_TOKENS = 512
_OPENING = 2
_TURNS, _ONSET = 5, 8  # of the gap after to that before: more for an onset, which is chosen to split the gap
_PEAK, _WILD = 0.99, 4  # a row goes wrong at its first gap above a quarter of this quantile
_CLEAN, _TAIL = 0.1, 4  # an onset needs a clean start, as a share of what follows, and a few tokens after it


def pattern(table: Table) -> Finding | None:
    """A row is clean up to the first token that differs, and no later token has the same context."""
    first, later = table.level(table.turn == 0), table.level(table.turn > 0)
    if later > _TURNS * first:
        evidence = f"First turns are clean (median |d| {first:.2g}), and later turns are not ({later:.2g})."
        return Finding(NAME, "unknown", table.share(table.turn > 0) * (1 - first / later), evidence, _FIX)

    onsets = np.full(len(table.rows), np.inf)
    wild = table.gap > np.quantile(table.gap, _PEAK) / _WILD
    np.minimum.at(onsets, table.row[wild], table.position[wild])
    after = table.position >= table.spread(onsets)
    before = ~after & table.spread(np.isfinite(onsets))
    low, high, rows = table.level(before), table.level(after), np.isfinite(onsets).sum()
    if not high > _ONSET * low or before.sum() < _CLEAN * after.sum() or after.sum() < _TAIL * rows:
        return None
    evidence = f"{rows} rows are clean up to some token (median |d| {low:.2g}), and wrong from there on ({high:.2g})."
    return Finding(NAME, "unknown", table.share(after) * (1 - low / high), evidence, _FIX)


def slip(table: Table) -> Finding | None:
    """Two tokens that are merged, or one that is split, put the rest of their row out of step by a place or more."""
    table = table.where(
        (table.row < _SLIP_ROWS)
        & (table.position - table.spread([row.prompt_length for row in table.rows]) < _SLIP_TOKENS)
    )
    gaps = table.gap.clip(max=_SLIP_CAP)
    gains = [_gain(table.where(table.row == row)) for row in np.unique(table.row)]
    rows = np.count_nonzero(gains)
    share = sum(gains) / max(gaps.sum(), TINY)
    if share < _SLIP_SHARE:
        return None
    evidence = (
        f"{rows} rows start in step, and from some token on the two sides' log-probs are a few places apart and only "
        "roughly equal, as when text is encoded again into other tokens."
    )
    return Finding(NAME, "unknown", share, evidence, _FIX)


def _gain(own: Table) -> float:
    """How much of one row's gap goes along the best path that starts unshifted, and pays for each change of shift."""
    if len(own) < 2 * _TAIL or own.gap[:_OPENING].mean() >= _CLEAN * own.gap.mean():
        return 0.0
    shifts = np.arange(-_MOST_SLIP, _MOST_SLIP + 1)
    places = (np.arange(len(own))[:, None] + shifts).clip(0, len(own) - 1)
    gaps = np.abs(own.trainer[places] - own.rollout[:, None]).clip(max=_SLIP_CAP)
    costs = np.where(shifts == 0, gaps[0], np.inf)
    for token in gaps[1:]:
        beside = np.minimum(np.append(costs[1:], np.inf), np.append(np.inf, costs[:-1]))
        costs = np.minimum(costs, beside + _SLIP_COST) + token
    return max(gaps[:, shifts == 0].sum() - costs[shifts != 0].min(), 0.0)


@dataclass(frozen=True)
class Splice(Change):
    """At each `place` of a row, a token is `added`, or with None one is left out."""

    place: str
    added: int | None
    stage = Stage.TOKENS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        for index, row in enumerate(run.rows):
            edges = np.diff(scorer.rows[row].mask[: len(scorer.token_ids[row])].astype(int), prepend=0)
            starts = np.flatnonzero(edges > 0)
            places: dict[str, Array] = {
                _START: np.zeros(1, int),
                _PROMPT_END: starts[:1],
                _TURN_END: np.flatnonzero(edges < 0),
                _TURN_START: starts[1:],
            }
            is_before = self.added is None and self.place in (_PROMPT_END, _TURN_START)
            for at in places[self.place]:
                if self.added is not None:
                    run.splice(index, at, at, [self.added])
                else:
                    run.splice(index, at - is_before, at - is_before + 1)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        what = "one token less" if self.added is None else f"one more token, of id {self.added},"
        return Description(f"there is {what} at {self.place}", _FIX, self.place)


def trials(fit: Fit) -> Iterator[Change]:
    """A chat template and a tokenizer may each add a start token, and a template a separator between turns."""
    scorer = fit.scorer
    special = dict.fromkeys(
        [*special_ids(scorer.model.config.get_text_config())[::-1], int(scorer.rows[0].token_ids[0])]
    )
    # What templates put between turns is among the commonest of the tokens that were not sampled.
    unsampled = Counter(np.concatenate([row.token_ids[~row.mask] for row in scorer.rows]).tolist())
    separators = [*special, *(token for token, _ in unsampled.most_common(_SEPARATORS))]
    removal = [None] * (min(row.prompt_length for row in scorer.rows) > 1)
    yield from (Splice(_START, token) for token in (*special, *removal))
    yield from (Splice(_PROMPT_END, token) for token in dict.fromkeys((*removal, *separators)))
    if scorer.table.turn.any():
        yield from (
            Splice(at, token) for at in (_TURN_END, _TURN_START) for token in dict.fromkeys((None, *separators))
        )


CAUSE = Cause(
    NAME,
    patterns=(Pattern(slip, rank=38, is_beyond_trials=True), Pattern(pattern, rank=80, is_conclusive=False)),
    trials=trials,
    order=5,
)
