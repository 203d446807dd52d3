"""Finds the few rows of a batch whose log-probs are proved not to be those of their tokens."""

from collections.abc import Callable

import numpy as np

from tim_plugin.doctor.causes import all_causes
from tim_plugin.doctor.table import Table
from tim_plugin.guard.batches import Examined

# With more of the rows corrupt, the fault is in the system, and leaving them out would bias training.
_MOST_SHARE = 1 / 8
# An examination sees only the worst rows, so the rest of the batch is examined again, up to this many times.
_ROUNDS = 4


def without_corrupt_rows(
    examined: Examined, rows: list[int], examine: Callable[[list[int]], Examined]
) -> tuple[list[int], Examined]:
    """Returns the `rows` to leave out, and the examination of the others. None is left out if there are many."""
    corrupt: set[int] = set()
    rest = examined
    for _ in range(_ROUNDS):
        if not (found := _proved_corrupt(rest)):
            return sorted(corrupt), rest
        corrupt.update(found)
        if len(corrupt) > _MOST_SHARE * len(rows):
            break
        rest = examine([row for row in rows if row not in corrupt])
    return [], examined


def _proved_corrupt(examined: Examined) -> list[int]:
    table = Table.of(examined.parsed)
    verdicts = [cause.corrupt_rows(table) for cause in all_causes().values() if cause.corrupt_rows]
    return np.array(examined.rows)[np.any(verdicts, axis=0)].tolist()
