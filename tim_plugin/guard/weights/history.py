"""Remembers what each rank has held, to tell a tensor that stands still while the trainer's moves."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tim_plugin.guard.weights.holdings import Holding

# Besides the first, this many states of a tensor are remembered, to say which version an engine went back to.
_STATES = 8
# The spacing of bfloat16 values near 1.
_BF16_STEP = 2**-7


class Stale(NamedTuple):
    """A rank holds what it held at `version`, when the trainer had other values."""

    rank: int
    version: int
    # How many of the sampled values have moved since, and how many elements even 4-bit rounding would show as moved.
    moved: int
    visible: float


class _State(NamedTuple):
    version: int
    sent: int
    sample: NDArray[np.float32]


class History:
    def __init__(self) -> None:
        self._states: dict[object, dict[int, _State]] = defaultdict(dict)

    def copy(self) -> "History":
        other = History()
        other._states.update((key, dict(states)) for key, states in self._states.items())
        return other

    def note(self, holding: Holding, version: int) -> list[Stale]:
        sums = (part.sums.get(holding.first.dtype) or next(iter(part.sums.values())) for part in holding.parts)
        sent = hash(tuple(each.total.tobytes() for each in sums))
        now, found = _State(version, sent, np.concatenate([part.sample for part in holding.parts])), []
        for rank, shard in holding.shards.items():
            states = self._states[holding.name, shard.experts, rank]
            then = states.setdefault(hash(shard.sums[shard.dtype].total.tobytes()), now)
            if then.sent != sent and then.sample.shape == now.sample.shape and shard.size:
                found.append(Stale(rank, then.version, *_movement(holding, then.sample, now.sample)))
            if len(states) > _STATES + 1:
                del states[list(states)[1]]
        return found


def _movement(holding: Holding, then: NDArray[np.float32], now: NDArray[np.float32]) -> tuple[int, float]:
    """An element crosses to another level with a chance of its move over the levels' spacing.

    At 4 bits that spacing is under the values' root mean square. A tensor with 1 added to it has bfloat16's as well.
    """
    spacing = np.sqrt(np.square([then, now], dtype=np.float64).mean())
    if holding.first.dtype in ("bfloat16", "float16", "float32") and holding.first.sample.size:
        spacing += _BF16_STEP * np.abs(holding.first.sample).mean()
    chance = np.minimum(np.abs(now - then) / (spacing or 1), 1).mean()
    size = sum(part.size for part in holding.parts) / len(holding.shards)
    return int((now != then).sum()), float(np.nan_to_num(chance) * size)
