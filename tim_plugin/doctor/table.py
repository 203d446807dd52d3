"""The sampled tokens of some rows, side by side in flat columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from tim_plugin.data.batch import FLOOR, LOG_RATIO_LIMIT
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.thresholds import alarm_k3

# A row whose mean |d| is above this is broken, however small a share of the batch it is.
_BROKEN_ROW = 0.7
_BROKEN_ROW_TOKENS = 16

# Times that limit: for a quantised engine, and the most that one token counts.
_QUANTIZED_ROW = 3
_TOKEN_CAP = 3

# A row stands out if this share of its uncertain tokens is off by this much, and by this many times the usual.
_ODD_SHARE = 0.4
_ODD_GAP = 0.25
_ODD_FACTOR = 10

# Outliers: 3 tokens or 1 in 100, but at most 1 in 20.
_WILD_TOKENS = 3
_WILD_ONE_IN = 100
_WILD_AT_MOST = 20

_SURE = -0.1  # a log-prob of 90%

# A median needs a few tokens, and a ratio of two medians needs no zero.
_LEVEL_TOKENS = 8
_LEAST_LEVEL = 1e-6

TINY = 1e-30  # stands in for a zero divisor
Means = dict[int, tuple[int, float, float]]  # for each key of a profile: tokens, k3 and the mean of |d|


@dataclass(frozen=True, eq=False)
class Table:
    """`row` indexes `rows`, `position` the row's ids. `turn` counts from 0, and `offset` from the turn's start."""

    rows: Sequence[Row]
    row: Array
    position: Array
    turn: Array
    offset: Array
    rollout: Array
    trainer: Array
    lag: Array

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Table":
        """A missing trainer's log-probs are NaN."""
        lengths = np.array([len(row.mask) for row in rows])
        sampled = np.flatnonzero(np.concatenate([row.mask for row in rows]))

        def column(name: str, absent: float) -> Array:
            parts = [getattr(row, name) for row in rows]
            if all(part is None for part in parts):
                return np.full(len(sampled), absent)
            filled = [np.full(n, absent) if part is None else part for part, n in zip(parts, lengths, strict=True)]
            return np.concatenate(filled)[sampled]

        row = np.repeat(np.arange(len(rows)), lengths)[sampled]
        position = sampled - (lengths.cumsum() - lengths)[row]
        new_row = np.diff(row, prepend=-1) != 0
        new_turn = new_row | (np.diff(position, prepend=0) != 1)
        turns = new_turn.cumsum()
        index = np.arange(len(row))
        turn = turns - np.maximum.accumulate(turns * new_row)
        offset = index - np.maximum.accumulate(index * new_turn)
        return cls(rows, row, position, turn, offset, column("rollout", 0), column("trainer", np.nan), column("lag", 0))

    def __len__(self) -> int:
        return len(self.row)

    @property
    def info(self) -> RunInfo:
        return self.rows[0].info

    @cached_property
    def token_ids(self) -> Array:
        lengths = np.array([len(row.mask) for row in self.rows])
        starts = lengths.cumsum() - lengths
        return np.concatenate([row.token_ids for row in self.rows])[starts[self.row] + self.position]

    def where(self, keep: Array) -> "Table":
        if keep.dtype == bool and keep.all():
            return self
        return replace(self, **{field.name: getattr(self, field.name)[keep] for field in fields(self)[1:]})

    def spread(self, values: Sequence[float] | Array) -> Array:
        """Returns a value for each row, as a value for each token."""
        return np.asarray(values)[self.row]

    def row_sums(self, values: Array | None = None) -> Array:
        """Without `values`, it returns each row's count of tokens."""
        return np.bincount(self.row, values, len(self.rows))

    def row_means(self, values: Array) -> Array:
        return self.row_sums(values) / np.maximum(self.row_sums(), 1)

    @cached_property
    def finite(self) -> Array:
        return is_finite(self.rollout) & is_finite(self.trainer)

    @cached_property
    def d(self) -> Array:
        return (self.trainer - self.rollout).clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)

    @cached_property
    def gap(self) -> Array:
        """Returns |d|. Shares of "the gap" are shares of its sum, which a few wild tokens sway less than they do k3."""
        return np.abs(self.d)

    @cached_property
    def k3(self) -> Array:
        return k3_of(self.d)

    @cached_property
    def uncertain(self) -> Array:
        """Returns tokens that can show a fault. Where both sides are sure of a token, they agree whatever is wrong."""
        return np.minimum(self.rollout, self.trainer) < _SURE

    @property
    def uncertainty(self) -> Array:
        """Returns 1 - p, by the trainer or the engine, whichever is surer of the token."""
        return -np.expm1(np.maximum(self.rollout, self.trainer).clip(max=0))

    @property
    def is_large(self) -> bool:
        """Returns whether the gap is beyond rounding, leaving out the few tokens that one flipped expert can throw
        far.
        """
        kept = len(self) - wild_tokens(len(self))
        return kept > 0 and bool(np.partition(self.k3, kept - 1)[:kept].mean() > alarm_k3(self.info))

    @property
    def broken_rows(self) -> Array:
        limit = _BROKEN_ROW * (_QUANTIZED_ROW if self.info.unmatched_quantization else 1)
        return (self.row_means(self.gap.clip(max=_TOKEN_CAP * limit)) > limit) & (self.row_sums() >= _BROKEN_ROW_TOKENS)

    def odd_rows(self, usual: float) -> Array:
        """Returns rows whose uncertain tokens are far further apart than `usual`, a median gap, and than rounding puts
        any.
        """
        gaps = self.where(self.uncertain)
        is_far = gaps.gap > max(_ODD_FACTOR * usual, _ODD_GAP)
        return (gaps.row_means(is_far) > _ODD_SHARE) & (gaps.row_sums() >= _BROKEN_ROW_TOKENS)

    def share(self, tokens: Array) -> float:
        """Returns the share of the gap that lies on `tokens`."""
        return float(self.gap[tokens].sum() / max(self.gap.sum(), TINY))

    def level(self, tokens: Array) -> float:
        """Returns the median gap of the uncertain ones among `tokens`.

        NaN, which fails any comparison, if there are few.
        """
        gaps = self.gap[tokens & self.uncertain]
        if len(gaps) >= _LEVEL_TOKENS:
            return float(np.median(gaps)) + _LEAST_LEVEL
        return np.nan


def wild_tokens(tokens: int, at_most_one_in: int = _WILD_AT_MOST) -> int:
    """Returns how many of so many tokens one flipped expert can throw far."""
    return min(tokens // at_most_one_in, max(_WILD_TOKENS, tokens // _WILD_ONE_IN))


def k3_of(d: Array) -> Array:
    d = d.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return np.expm1(d) - d


def is_finite(log_probs: Array) -> Array:
    return (log_probs > FLOOR) & (log_probs < np.inf)
