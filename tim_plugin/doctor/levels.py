"""The size of a gap, when one is clearly larger than another, and the jumps in a run's history."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tim_plugin.doctor.rows import Array

# A sixth of a published dense model's k3 in bfloat16. Below it, no multiple matters to training.
_NEGLIGIBLE_K3 = 1e-4
# Twice, so that a gap which has tripled shows in spite of sampling error.
_FACTOR, _STANDARD_ERRORS = 2, 4
# A step is compared with this many before it, and has to stand out from the highest of them too.
_MEMORY, _OVER_HIGHEST = 8, 1.3


@dataclass(frozen=True)
class Level:
    """Sums of k3 over some tokens, without the worst: one flipped expert can throw a token far."""

    tokens: int
    total: float
    squares: float

    @classmethod
    def of(cls, k3: Array) -> "Level":
        rest = np.delete(k3, k3.argmax())
        return cls(len(rest), float(rest.sum()), float(rest @ rest))

    @classmethod
    def pooled(cls, levels: Sequence["Level"]) -> "Level":
        tokens = sum(each.tokens for each in levels)
        return cls(tokens, sum(each.total for each in levels), sum(each.squares for each in levels))

    @property
    def k3(self) -> float:
        return self.total / max(self.tokens, 1)

    def times(self, factor: float) -> "Level":
        return Level(self.tokens, self.total * factor, self.squares * factor**2)

    def exceeds(self, usual: "Level") -> bool:
        if not usual.tokens or self.k3 <= max(_FACTOR * usual.k3, _NEGLIGIBLE_K3):
            return False
        # Few tokens understate the variance, which is at least that of a normal d.
        variance = max(usual.squares / usual.tokens - usual.k3**2, 2 * usual.k3**2)
        return self.k3 - usual.k3 > _STANDARD_ERRORS * math.sqrt(variance * (1 / self.tokens + 1 / usual.tokens))


@dataclass(frozen=True)
class Jump:
    """k3 rises from `before` to `after` at `step`, and stays up through `last_step`."""

    step: int
    last_step: int
    before: float
    after: float

    def __str__(self) -> str:
        return f"k3 jumps from {self.before:.2g} to {self.after:.2g} at step {self.step}"


def find_jumps(steps: Mapping[int, Level]) -> list[Jump]:
    """`steps` are in order. Rows that name no step are under a negative one."""
    numbers = [step for step, level in steps.items() if step >= 0 and level.tokens]
    jumps: list[Jump] = []
    recent: deque[Level] = deque(maxlen=_MEMORY)
    for index, step in enumerate(numbers):
        level, usual = steps[step], Level.pooled(recent)
        if level.exceeds(usual) and level.k3 > _OVER_HIGHEST * max(each.k3 for each in recent):
            last = index
            while last + 1 < len(numbers) and steps[numbers[last + 1]].exceeds(usual):
                last += 1
            jumps.append(Jump(step, numbers[last], usual.k3, level.k3))
            if last > index:  # the new level is the usual one from here on
                recent.clear()
        recent.append(level)
    return jumps
