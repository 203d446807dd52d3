"""Tells which ranks hold wrong experts, where the blocks of a layer's experts are kept only by pool."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tim_plugin.guard.weights.entries import pooled
from tim_plugin.guard.weights.layouts import Comparison, Matrix, Outcome, compare, misplaced
from tim_plugin.guard.weights.sums import MODULUS, Sums


def by_pools(
    by_expert: Comparison, parts: Sequence[Matrix], pools: Sequence[Sums], shards: Sequence[Matrix], is_padded: bool
) -> Comparison:
    """`by_expert` compared `parts` with `shards` without blocks. `pools` has the blocks of each part.

    A pool shows the rank, and the experts' own sums show which of the pool it is.
    """
    count, experts = len(pools[0].rows), len(parts[0].sums.rows)
    if any(len(each.rows) != count for each in pools):
        return by_expert
    sent = [part._replace(sums=each) for part, each in zip(parts, pools, strict=True)]
    held = [shard._replace(sums=pooled(shard.sums, count)) for shard in shards]
    outcome, wrong, _ = compare(sent, held, is_padded)
    if outcome == Outcome.UNKNOWN:
        return by_expert
    # The shards of one expert have traded ranks, and those of its pool only in part.
    if outcome == Outcome.REORDERED and (traded := misplaced(sent, held)) is not None:
        outcome, wrong = Outcome.DIFFERS, traded
    wrong = wrong.repeat(experts // count, 1)
    suspects = _wrong_totals(parts, shards)
    if outcome == Outcome.EQUAL and suspects.any():  # errors that cancel within a pool
        return Comparison(Outcome.DIFFERS, np.tile(suspects, (len(shards), 1)))
    if not by_expert.wrong.all():  # as it is where no layout fits
        suspects |= by_expert.wrong.any(0)
    if (wrong & suspects).any():
        return Comparison(outcome, wrong & suspects)
    return Comparison(outcome, wrong, is_by_pool=not wrong.any(0).all())


def _wrong_totals(parts: Sequence[Matrix], shards: Sequence[Matrix]) -> NDArray[np.bool_]:
    """The experts of which all ranks together hold neither one copy, nor as many as they have room for."""
    sent, held = (sum(each.shape[0] * each.shape[1] for each in side) for side in (parts, shards))
    ours, theirs = (np.sum([each.sums.total for each in side], 0) for side in (parts, shards))
    return ((theirs - ours) % MODULUS != 0) & ((theirs - held // sent * ours) % MODULUS != 0)
