"""Tells which ranks hold wrong experts, where the blocks of a layer's experts are kept only by group."""

from collections.abc import Sequence

import numpy as np

from tim_plugin.guard.weights.entries import grouped
from tim_plugin.guard.weights.layouts import Comparison, LayoutRules, Outcome, compare, has_same_values, misplaced
from tim_plugin.guard.weights.splits import Matrix
from tim_plugin.guard.weights.sums import Sums


def compare_groups(
    by_expert: Comparison, parts: Sequence[Matrix], groups: Sequence[Sums], shards: Sequence[Matrix], rules: LayoutRules
) -> Comparison:
    """`by_expert` compared `parts` with `shards` without blocks. `groups` has the blocks of each part.

    A group shows the rank, and the experts' own sums show which of the group it is.
    """
    count = len(groups[0].rows)
    if any(len(sums.rows) != count for sums in groups):
        return by_expert
    size = len(parts[0].sums.rows) // count
    sent = [part._replace(sums=sums) for part, sums in zip(parts, groups, strict=True)]
    # The weights of a group's experts are the first odd numbers, which add up to a square.
    held = [shard._replace(sums=grouped(shard.sums, count), multiplicity=size**2) for shard in shards]
    outcome, wrong, _ = compare(sent, held, rules)
    if outcome == Outcome.UNKNOWN:
        return by_expert
    # The shards of one expert have traded ranks, and those of its group only in part.
    if outcome == Outcome.REORDERED and (traded := misplaced(sent, held, rules)) is not None:
        outcome = Outcome.DIFFERS
        wrong = traded
    wrong = wrong.repeat(size, 1)
    suspects = ~has_same_values(parts, shards)
    if outcome == Outcome.EQUAL and suspects.any():  # errors that cancel within a group
        return Comparison(Outcome.DIFFERS, np.tile(suspects, (len(shards), 1)))
    if not by_expert.wrong.any(0).all():  # as it is where no layout fits
        suspects |= by_expert.wrong.any(0)
    if (wrong & suspects).any():
        return Comparison(outcome, wrong & suspects)
    return Comparison(outcome, wrong, is_by_group=not wrong.any(0).all())
