"""The engine puts a token of its own choice at one place of every row, as a thinking budget does."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, Pattern
from tim_plugin.doctor.rescore.changes import Change, Description, Setup, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table

NAME = "forced_token"
_FIX = (
    "Give a token that the engine forces mask 0, since the policy did not sample it. Look for a thinking budget, a "
    "forced end token, or a logits processor."
)
_FAR = 1.0  # in log-prob
_LEAST_ROWS = 3
_MOST_ROWS = 0.5  # of those that reach the place
_MOST = 0.5  # of the gap
_FEW = 0.25  # of the tokens


def _find(table: Table, is_far: Array) -> tuple[int, str, Array] | None:
    """Returns the id, its place in words and its tokens, where one id at one place is far off in most rows."""
    if not is_far.any():
        return None
    ends = np.array([len(row.mask) for row in table.rows])
    ways = {
        "token {} of the answer": table.position - table.spread([row.prompt_length for row in table.rows]),
        "position {}": table.position,
        "{} from the row's end": table.spread(ends) - 1 - table.position,
    }
    best = None
    for words, places in ways.items():
        pairs = zip(table.token_ids[is_far].tolist(), places[is_far].tolist(), strict=True)
        [((token, place), rows)] = Counter(pairs).most_common(1)
        is_common = rows >= max(_LEAST_ROWS, _MOST_ROWS * (places == place).sum())
        if is_common and (best is None or rows > best[0]):
            best = rows, (token, words.format(place), (places == place) & (table.token_ids == token))
    return best and best[1]


def pattern(table: Table) -> Finding | None:
    found = _find(table, table.d < -_FAR)
    if not found or table.share(found[2]) < _MOST or found[2].mean() > _FEW:
        return None
    token, place, tokens = found
    evidence = (
        f"In {tokens.sum()} rows, {place} has the id {token}. The engine gives it a mean log-prob of "
        f"{table.rollout[tokens].mean():.2g}, and the trainer {table.trainer[tokens].mean():.2g}."
    )
    return Finding(NAME, "engine", table.share(tokens), evidence, _FIX, setting=f"token={token}")


@dataclass(frozen=True)
class Forced(Change):
    """The side's log-probs at these `indices` of the table are taken as given."""

    token: int
    place: str
    indices: tuple[int, ...]
    values: tuple[float, ...]
    stage = Stage.PLACES

    def adjust(self, scorer: Scorer, scores: Array, earlier: Setup) -> Array:
        forced = scores.copy()
        forced[list(self.indices)] = self.values
        return forced

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"the id {self.token} is forced as {self.place}", _FIX, f"token={self.token}")


def trials(fit: Fit) -> Iterator[Change]:
    if found := _find(fit.scorer.table, fit.target - fit.scores > _FAR):
        token, place, tokens = found
        yield Forced(token, place, tuple(np.flatnonzero(tokens).tolist()), tuple(fit.target[tokens].tolist()))


CAUSE = Cause(NAME, patterns=(Pattern(pattern, rank=35, in_small_gaps=True),), trials=trials, cost=Cost.LOGITS, order=6)
