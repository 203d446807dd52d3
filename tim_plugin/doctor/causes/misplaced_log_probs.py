"""One side's log-probs are right, and stand in other places or other rows, as when shards are joined out of order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tim_plugin.data.findings import Finding
from tim_plugin.doctor.cause import Cause, Pattern, Residual
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer, max_positions, vocabulary
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import TINY, Table

NAME = "misplaced_log_probs"
_FIX = (
    "Follow that side's log-probs from the model to the batch: the order in which sequence- or context-parallel shards "
    "and micro-batches are joined, whether rows are put back after balancing or sorting, and the slices that remove "
    "padding and prompts."
)
# A run of this many values is sought elsewhere. Enough of them have to be uncertain for a match to be no luck.
_RUN = 6
_UNCERTAIN = -0.2
_LEAST_UNCERTAIN = 3
# It matches where the mean |d| is at most this, and this share of that in its own place.
_NEAR = 0.08
_NEARER = 0.1
_MOST = 0.6  # of the gap has to lie in runs that match
_SOUGHT_TOKENS = 1024
_POOL_TOKENS = 1 << 15
_LOGITS = 1 << 26  # that a whole row may take


def _matched(values: Array, own: Array, rows: Array, pool: Array) -> Array:
    """Returns which of `values` lie in a run that is far from `own`, the right values of its place, and is found in
    `pool`.
    """
    is_matched = np.zeros(len(values), bool)
    if min(len(values), len(pool)) < _RUN:
        return is_matched
    runs = sliding_window_view(values, _RUN)
    here = np.abs(runs - sliding_window_view(own, _RUN)).mean(1)
    is_telling = ((runs < _UNCERTAIN).sum(1) >= _LEAST_UNCERTAIN) & (rows[: len(runs)] == rows[_RUN - 1 :])
    starts = np.flatnonzero(is_telling & (here > _NEAR))
    others = torch.tensor(sliding_window_view(pool, _RUN), dtype=torch.float32)
    for block in np.array_split(starts, len(starts) // 128 + 1):
        elsewhere = torch.cdist(torch.tensor(runs[block], dtype=torch.float32), others, p=1).amin(1).numpy() / _RUN
        for start in block[elsewhere < np.minimum(_NEAR, _NEARER * here[block])]:
            is_matched[start : start + _RUN] = True
    return is_matched


def pattern(table: Table) -> Finding | None:
    sought = table.where(np.arange(len(table)) < _SOUGHT_TOKENS)
    is_matched = _matched(sought.trainer, sought.rollout, sought.row, table.rollout[:_POOL_TOKENS])
    if sought.share(is_matched) < _MOST:
        return None
    evidence = f"{is_matched.sum()} of {len(sought)} of the trainer's log-probs match the engine's at other positions."
    return Finding(NAME, "unknown", sought.share(is_matched), evidence, _FIX)


def from_residual(residual: Residual) -> Finding | None:
    """The right values are the other side's, and the model's of the prompts, which a capture does not have."""
    fit = residual.fit
    if residual.side == "engine":
        other = residual.whole.trainer
    else:
        other = residual.whole.rollout
    pool = np.concatenate([other[:_POOL_TOKENS], *_whole_rows(fit)])
    is_matched = _matched(fit.target, fit.scores, fit.scorer.table.row, pool)
    share = fit.errors[is_matched].sum() / max(fit.errors.sum(), TINY)
    if share < _MOST:
        return None
    evidence = (
        f"The {residual.side} has the right values in the wrong places: {is_matched.sum()} of its {len(is_matched)} "
        "rescored log-probs lie in runs that the model gives at other positions or in other rows."
    )
    return Finding(NAME, residual.side, share * residual.share, evidence, _FIX)


def _whole_rows(fit: Fit) -> Iterator[Array]:
    """Yields the model's log-probs of every token of each row that is short enough."""
    model = fit.scorer.model
    for row in fit.scorer.rows:
        if len(row.mask) <= min(_LOGITS // vocabulary(model), max_positions(model)):
            every = replace(row, mask=np.arange(len(row.mask)) > 0, routes=None, kept_sizes=None)
            yield Scorer(fit.scorer.reference, Table.of([every])).scores(fit.base)


CAUSE = Cause(NAME, patterns=(Pattern(pattern, rank=20),), from_residual=from_residual)
