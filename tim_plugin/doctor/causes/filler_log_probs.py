"""Padding under the mask: a run of one value, where the other side says that the tokens were not certain."""

import numpy as np

from tim_plugin.doctor.cause import Cause, Defect
from tim_plugin.doctor.causes import constrained_decoding
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table, is_finite

NAME = "filler_log_probs"
WHAT = "filler: runs of zeros or of one value, where the tokens were not certain"
FIX = {
    "engine": "Find the code that pads the rollout's log-probs, in the agent loop or where a rollout is resumed or "
    "cut. Tokens that the engine did not sample, such as tool output or an added end token, need mask 0. "
    "Greedy sampling gives zeros too, and so does a grammar where it forces a token.",
    "trainer": "The trainer scored fewer tokens than the mask covers. Check its maximum length, and where it pads.",
}
# How far below an honest 0 the other side is: within rounding, clearly unsure, and so far that one token tells.
_SLACK = 0.15
_DOUBTFUL = 1
_UNLIKELY = 3

# The weaker the sign, the longer the run. Padding is likeliest at a turn's end.
_RUN_AT_END = 2
_RUN = 4
_LONG_RUN = 8


def mark(table: Table) -> Array:
    values = table.rollout
    other = np.where(is_finite(table.trainer), table.trainer, 0.0)
    if not len(values):
        return np.zeros(0, bool)
    if not values.any() and np.count_nonzero(table.row_sums()) > 1 and not other.any():
        return np.isnan(table.trainer)  # with nothing to compare with, only whole batches of zeros are suspect
    starts = np.flatnonzero((table.offset == 0) | (values != np.roll(values, 1)))
    lengths = np.diff(starts, append=len(values))
    lowest = np.minimum.reduceat(other, starts)
    highest = np.maximum.reduceat(other, starts)
    mean = np.add.reduceat(other, starts) / lengths
    ends_turn = np.append(table.offset[starts[1:]] == 0, True)
    # Under top-p, a token that is alone in the kept set has an honest 0.
    honest = np.log([row.info.top_p for row in table.rows])[table.row[starts]] - _SLACK
    zeros = (lowest < honest - _DOUBTFUL) & (lengths >= np.where(ends_turn, _RUN_AT_END, _RUN))
    zeros |= (mean < honest) & (lengths >= _LONG_RUN) | ends_turn & (lowest < honest - _UNLIKELY)
    if zeros[values[starts] == 0].any() and constrained_decoding.pattern(table):
        zeros[:] = False  # a token that a grammar forces has an honest 0 too
    constant = (lengths >= _LONG_RUN) & (highest - lowest > _DOUBTFUL) & is_finite(values[starts])
    return np.repeat(np.where(values[starts] == 0, zeros, constant), lengths)


def corrupt_rows(table: Table) -> Array:
    """Most of the row has to be filler. A few such tokens, as in each row that was cut off, leave it worth training."""
    return table.row_means(mark(table)) > 1 / 2


CAUSE = Cause(NAME, defect=Defect(mark, WHAT, FIX), corrupt_rows=corrupt_rows)
