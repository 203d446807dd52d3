"""One side's log-probs sit beside the wrong tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, Pattern
from tim_plugin.doctor.rescore.changes import Change, Description, Setup, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer, token_log_probs
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table

NAME = "token_shift"
_SHIFTS = (1, -1, 2, -2, 3, -3)
_FIX = (
    "Line the log-probs up with the tokens: entry i is log p(token i | tokens before i), which comes from the logits "
    "at i - 1. Check the slice where the prompt ends, and any token added to or cut from the ids alone."
)

# The true shift removes most of a row's gap, and such rows hold most of the whole.
_LEFT = 0.4
_MOST = 0.5


# Fewer, in a row or in all, can match by chance.
_ROW_TOKENS = 3
_TOKENS = 6


# A row's first tokens, and the share of them that a true shift makes worse by chance.
_OPENING = 4
_WORSE = 0.3

# Among many sound rows, one has to prove its shift alone: it leaves less of the gap, and mends several tokens by much.
_LEFT_ALONE = 0.3
_MENDED_TOKENS = 4
_MENDED = 0.25
_TESTABLE = 0.6  # the share of tokens with a source. The others are taken as given, and would fit anything


def sources(table: Table, shift: int) -> tuple[Array, Array]:
    """Returns, for each token, the one `shift` places on, and whether the table has it."""
    source = (np.arange(len(table)) + shift).clip(0, len(table) - 1)
    return source, (table.row[source] == table.row) & (table.position[source] == table.position + shift)


def _places(shift: int) -> str:
    return f"{abs(shift)} place{'s' if abs(shift) > 1 else ''} {'later' if shift > 0 else 'earlier'}"


def _mended(table: Table, shift: int, alone: bool) -> tuple[Array, Array, Array, Array]:
    """Returns the rows that the shift mends, each `alone` if asked; the tokens with a source; their gaps before and
    after.
    """
    source, exists = sources(table, shift)
    before = table.gap * exists
    after = np.abs(table.trainer[source] - table.rollout) * exists
    rows = (table.row_sums(after) < _LEFT * table.row_sums(before)) & (table.row_sums(exists) >= _ROW_TOKENS)
    if alone:
        rows &= table.row_sums(after) < _LEFT_ALONE * table.row_sums(before)
        rows &= table.row_sums(before - after > _MENDED) >= _MENDED_TOKENS
    return rows, exists, before, after


def corrupt_rows(table: Table) -> Array:
    table = table.where(table.finite)
    return np.any([_mended(table, shift, alone=True)[0] for shift in _SHIFTS], axis=0)


def pattern(table: Table) -> Finding | None:
    """The shifted rows have to hold most of a large gap. In a small one, each has to prove its shift alone."""
    in_few_rows = not table.is_large
    found = []
    for shift in _SHIFTS:
        rows, exists, before, after = _mended(table, shift, in_few_rows)
        tokens = table.spread(rows)
        # A row that starts in step and slips later has had tokens merged or split.
        opening = tokens & exists & (table.turn == 0) & (table.offset < _OPENING)
        if (after[opening] > before[opening]).sum() > _WORSE * opening.sum():
            continue
        if (tokens & exists).sum() >= _TOKENS and (in_few_rows or table.share(tokens) > _MOST):
            share = table.share(tokens) * (1 - after[tokens].sum() / before[tokens].sum())
            evidence = (
                f"In {rows.sum()} rows, the engine's log-probs match the trainer's from {_places(shift)}. "
                f"One is {table.rows[int(rows.argmax())].where}."
            )
            found.append(Finding(NAME, "unknown", share, evidence, _FIX, setting=f"shift={shift}"))
    return max(found, key=lambda finding: finding.share, default=None)


@dataclass(frozen=True)
class Shift(Change):
    """At a turn's edge the scorer lacks the source, so the value is taken as given: `edges`."""

    shift: int
    edges: tuple[float, ...]
    stage = Stage.PLACES
    per_row = True

    def adjust(self, scorer: Scorer, scores: Array, earlier: Setup) -> Array:
        source, exists = sources(scorer.table, self.shift)
        shifted = scores[source]
        shifted[~exists] = self.edges
        return shifted

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"each is taken from the token {_places(self.shift)}", _FIX, f"shift={self.shift}")


@dataclass(frozen=True)
class ShiftedLabels(Change):
    """Each distribution is read at a neighbour's id."""

    shift: int
    stage = Stage.SOFTMAX

    def read(self, scorer: Scorer, logits: Tensor) -> Tensor:
        places = zip(scorer.table.row, scorer.table.position + self.shift, strict=True)
        ids = [scorer.rows[row].token_ids.take(position, mode="clip") for row, position in places]
        return token_log_probs(logits, torch.tensor(ids, dtype=torch.long, device=logits.device))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"each distribution is read at the id of the token {_places(self.shift)}"
        return Description(when, _FIX, f"label_shift={self.shift}")


@dataclass(frozen=True)
class ShiftedLogits(Change):
    """Each id is read from a neighbour's distribution. At a turn's edge the value is taken as given."""

    shift: int
    edges: tuple[float, ...]
    stage = Stage.SOFTMAX

    def read(self, scorer: Scorer, logits: Tensor) -> Tensor:
        source, exists = sources(scorer.table, self.shift)
        scores = token_log_probs(logits[torch.from_numpy(source)], scorer.tokens)
        scores[torch.from_numpy(~exists)] = scores.new_tensor(self.edges)
        return scores

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"each id is read from the logits {_places(self.shift)}"
        return Description(when, _FIX, f"logit_shift={self.shift}")


def trials(fit: Fit) -> Iterator[Change]:
    for shift in _SHIFTS:
        _, exists = sources(fit.scorer.table, shift)
        if exists.mean() > _TESTABLE:
            yield Shift(shift, tuple(fit.target[~exists]))
            if abs(shift) == 1:
                yield ShiftedLabels(shift)
                yield ShiftedLogits(shift, tuple(fit.target[~exists]))


CAUSE = Cause(
    NAME,
    patterns=(Pattern(pattern, rank=10, in_any_row=True),),
    trials=trials,
    cost=Cost.LOGITS,
    corrupt_rows=corrupt_rows,
)
