"""Remembers what each rank has held, to tell a tensor that stands still while the trainer's moves."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tim_plugin.guard.weights.sharded import ShardedParam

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


class WeightHistory:
    def __init__(self) -> None:
        self._states: dict[object, dict[int, _State]] = defaultdict(dict)

    def copy(self) -> "WeightHistory":
        other = WeightHistory()
        other._states.update((key, dict(states)) for key, states in self._states.items())
        return other

    def note(self, param: ShardedParam, version: int) -> list[Stale]:
        by_part = (part.sums.get(param.first.dtype) or next(iter(part.sums.values())) for part in param.parts)
        sent = hash(tuple(sums.total.tobytes() for sums in by_part))
        now = _State(version, sent, np.concatenate([part.sample for part in param.parts]))
        found = []
        for rank, shard in param.shards.items():
            states = self._states[param.name, shard.experts, rank]
            then = states.setdefault(hash(shard.own.total.tobytes()), now)
            if then.sent != sent and then.sample.shape == now.sample.shape and shard.size:
                found.append(Stale(rank, then.version, *_movement(param, then.sample, now.sample)))
            if len(states) > _STATES + 1:
                del states[list(states)[1]]
        return found


def root_mean_square(*samples: NDArray[np.float32]) -> float:
    return float(np.sqrt(np.square(samples, dtype=np.float64).mean()))


def crossing_chance(then: NDArray[np.float32], now: NDArray[np.float32], spacing: float) -> float:
    """An element crosses to another level of a rounding with a chance of its move over the levels' spacing."""
    return float(np.nan_to_num(np.minimum(np.abs(now - then) / (spacing or 1), 1).mean()))


def _movement(param: ShardedParam, then: NDArray[np.float32], now: NDArray[np.float32]) -> tuple[int, float]:
    """At 4 bits the spacing is under the values' root mean square. A tensor with 1 added has bfloat16's as well."""
    spacing = root_mean_square(then, now)
    if param.first.dtype in ("bfloat16", "float16", "float32") and param.first.sample.size:
        spacing += _BF16_STEP * np.abs(param.first.sample).mean()
    size = sum(part.size for part in param.parts) / len(param.shards)
    return int((now != then).sum()), crossing_chance(then, now, spacing) * size
