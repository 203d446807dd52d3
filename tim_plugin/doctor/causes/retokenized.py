"""The trainer's tokens are not those that the engine saw: text was decoded and encoded again."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Pattern
from tim_plugin.doctor.causes.token_shift import sources
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table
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
# A run of so many tokens has slipped if a shift of up to so many places leaves this share of its |d|, and at most this.
_RUN = 6
_MOST_SLIP = 6
_SLIP_LEFT = 0.3
_SLIP_GAP = 0.5
_EXACT = 0.04  # runs that match this well had the same context, so their tokens were the same too
_SLIPPED = 0.15  # of the gap has to lie in such runs. Other faults give up to 0.05
_OPENING = 2

# Of the gap after to that before: more for an onset, which is chosen to split the gap.
_TURNS = 5
_ONSET = 8


# A row goes wrong at its first gap above a quarter of this quantile.
_PEAK = 0.99
_WILD = 4


# An onset needs a clean start, as a share of what follows, and a few tokens after it.
_CLEAN = 0.1
_TAIL = 4


def pattern(table: Table) -> Finding | None:
    """A row is clean up to the first token that differs, and no later token has the same context."""
    first = table.level(table.turn == 0)
    later = table.level(table.turn > 0)
    if later > _TURNS * first:
        evidence = f"First turns are clean (median |d| {first:.2g}), and later turns are not ({later:.2g})."
        return Finding(NAME, "unknown", table.share(table.turn > 0) * (1 - first / later), evidence, _FIX)

    onsets = np.full(len(table.rows), np.inf)
    wild = table.gap > np.quantile(table.gap, _PEAK) / _WILD
    np.minimum.at(onsets, table.row[wild], table.position[wild])
    after = table.position >= table.spread(onsets)
    before = ~after & table.spread(np.isfinite(onsets))
    low = table.level(before)
    high = table.level(after)
    rows = np.isfinite(onsets).sum()
    if not high > _ONSET * low or before.sum() < _CLEAN * after.sum() or after.sum() < _TAIL * rows:
        return None
    evidence = f"{rows} rows are clean up to some token (median |d| {low:.2g}), and wrong from there on ({high:.2g})."
    return Finding(NAME, "unknown", table.share(after) * (1 - low / high), evidence, _FIX)


def slip(table: Table) -> Finding | None:
    """Two tokens that are merged, or one that is split, put the rest of their row out of step by a place or more."""
    if len(table) < _RUN:
        return None
    window = np.ones(_RUN) / _RUN
    own = np.convolve(table.gap, window, "valid")
    shifted = np.full(len(own), np.inf)
    for shift in (*range(-_MOST_SLIP, 0), *range(1, _MOST_SLIP + 1)):
        source, exists = sources(table, shift)
        gaps = np.where(exists, np.abs(table.trainer[source] - table.rollout), _RUN * _SLIP_GAP)
        shifted = np.minimum(shifted, np.convolve(gaps, window, "valid"))
    starts = (own > _SLIP_GAP) & (shifted < np.minimum(_SLIP_LEFT * own, _SLIP_GAP))
    opening = table.where((table.turn == 0) & (table.offset < _OPENING))
    is_in_step = table.spread(opening.row_means(opening.gap) < _CLEAN * table.row_means(table.gap))
    has_slipped = (np.convolve(starts, np.ones(_RUN)) > 0) & is_in_step
    if table.share(has_slipped) < _SLIPPED or not starts.any() or np.median(shifted[starts]) < _EXACT:
        return None
    rows = table.row_sums(has_slipped) > 0
    evidence = (
        f"{rows.sum()} rows start in step, and from some token on the two sides' log-probs are a few places apart and "
        "only roughly equal, as when text is encoded again into other tokens."
    )
    return Finding(NAME, "unknown", table.share(table.spread(rows)), evidence, _FIX)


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
        if self.added is None:
            what = "one token less"
        else:
            what = f"one more token, of id {self.added},"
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
    removal = [None] if min(row.prompt_length for row in scorer.rows) > 1 else []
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
