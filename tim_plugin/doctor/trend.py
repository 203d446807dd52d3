"""Holds each step's k3 against the run's own baseline, as the steps come in."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tim_plugin.doctor.kl_stats import KLStats
from tim_plugin.doctor.thresholds import CREEP_FACTOR, CREEP_LEAST_K3, JUMP_FACTOR, JUMP_LEAST_TOTAL

# A step is compared with this many before it, and has to stand out from the highest of them too.
_MEMORY = 8
_OVER_HIGHEST = 1.3
# The first and the latest fifth of the run are compared for a creep, within these bounds on their steps.
_WINDOW_PARTS = 5
_LEAST_WINDOW = 2
_MOST_WINDOW = 10
# A rise that a few wild tokens make is within this many of its own standard errors.
_OWN_STANDARD_ERRORS = 2.5
_KEPT_RISES = 256


@dataclass(frozen=True)
class StepKL:
    """`uncertainty` is the mean of 1 - p over the sampled tokens. The k3 of rounding grows in proportion to it."""

    kl: KLStats
    uncertainty: float

    @classmethod
    def pooled(cls, steps: Sequence["StepKL"]) -> "StepKL":
        kl = KLStats.pooled(step.kl for step in steps)
        return cls(kl, sum(step.uncertainty * step.kl.tokens for step in steps) / max(kl.tokens, 1))

    @classmethod
    def from_record(cls, values: Mapping[str, float]) -> "StepKL | None":
        """Where the guard was off, the record has only the batch's mean k3."""
        if (tokens := values.get("sample_tokens", 0)) >= 1:
            kl = KLStats(int(tokens), tokens * values.get("sample_k3", 0), tokens * values.get("sample_k3_squared", 0))
            return cls(kl, values.get("uncertainty", 1))
        if (tokens := values.get("on_policy_tokens", 0)) >= 1 and "k3_on_policy" in values:
            return cls(KLStats(int(tokens), tokens * values["k3_on_policy"], 0), 1)
        return None

    def for_record(self) -> dict[str, float]:
        return {
            "sample_tokens": self.kl.tokens,
            "sample_k3": self.kl.k3,
            "sample_k3_squared": self.kl.squares / max(self.kl.tokens, 1),
            "uncertainty": self.uncertainty,
        }

    def exceeds(self, usual: "StepKL", factor: float) -> bool:
        """The excess has to be more than chance, a few wild tokens or a less certain policy can explain."""
        if not usual.uncertainty > 0:  # a policy that is sure of every token shows nothing of its rounding
            return False
        expected = usual.kl.times(max(self.uncertainty / usual.uncertainty, 1))
        own_error = math.sqrt(self.kl.variance / max(self.kl.tokens, 1))
        return self.kl.exceeds(expected, factor) and self.kl.k3 - expected.k3 > _OWN_STANDARD_ERRORS * own_error


@dataclass
class Rise:
    """k3 is up from `before` to `after`. That is certain from `step` on, and holds through `last_step`."""

    kind: Literal["jump", "creep"]
    step: int
    last_step: int
    before: float
    after: float

    def __str__(self) -> str:
        if self.kind == "jump":
            return f"k3 jumps from {self.before:.2g} to {self.after:.2g} at step {self.step}"
        return (
            f"k3 creeps from {self.before:.2g} at the start to {self.after:.2g} by step {self.last_step}, which is "
            f"certain from step {self.step}"
        )


class Trend:
    """`rises` has the latest jumps and creeps, and `current` those that hold at the last step."""

    def __init__(self, steps: Iterable[tuple[int, StepKL]] = ()) -> None:
        self.rises: deque[Rise] = deque(maxlen=_KEPT_RISES)
        self.steps = 0
        self._first: list[StepKL] = []
        self._latest: deque[StepKL] = deque(maxlen=_MOST_WINDOW)
        self._since_jump: deque[StepKL] = deque(maxlen=_MEMORY)
        self._jump: tuple[Rise, StepKL] | None = None  # and the level that it left
        self._creep: Rise | None = None
        self._steps_at_jump = 0  # how many had come in when a jump last held
        for step, kl in steps:
            self.add(step, kl)

    @property
    def current(self) -> list[Rise]:
        jump = self._jump[0] if self._jump else None
        return [rise for rise in (jump, self._creep) if rise]

    def add(self, step: int, level: StepKL) -> None:
        """Steps come in order. Rows that name no step are under a negative one."""
        if step < 0 or not level.kl.tokens:
            return
        self.steps += 1
        self._follow_jump(step, level)
        if self._jump:
            self._steps_at_jump = self.steps
        self._since_jump.append(level)
        self._latest.append(level)
        if len(self._first) < _MOST_WINDOW:
            self._first.append(level)
        self._follow_creep(step)

    def _follow_jump(self, step: int, level: StepKL) -> None:
        if self._jump:
            jump, left = self._jump
            if not level.exceeds(left, JUMP_FACTOR):
                self._jump = None
            else:
                if jump.last_step == jump.step:  # it lasts, so a further jump is measured from the new level
                    self._since_jump = deque([self._since_jump[-1]], _MEMORY)
                jump.last_step = step
        usual = StepKL.pooled(self._since_jump)
        highest = max((earlier.kl.k3 for earlier in self._since_jump), default=0)
        stands_out = level.kl.k3 > _OVER_HIGHEST * highest and level.kl.total > JUMP_LEAST_TOTAL
        if stands_out and level.exceeds(usual, JUMP_FACTOR):
            jump = Rise("jump", step, step, usual.kl.k3, level.kl.k3)
            self.rises.append(jump)
            self._jump = jump, usual

    def _follow_creep(self, step: int) -> None:
        window = min(max(self.steps // _WINDOW_PARTS, _LEAST_WINDOW), _MOST_WINDOW)
        latest = list(self._latest)[-window:]
        start = StepKL.pooled(self._first[:window])
        now = StepKL.pooled(latest)
        # Once it is certain, it holds while it is half as large, so that it does not flicker at the limit.
        factor = JUMP_FACTOR if self._creep else CREEP_FACTOR
        # The median keeps a jump that has passed from counting again.
        typical = statistics.median_low(level.kl.k3 for level in latest)
        is_raised = typical > max(JUMP_FACTOR * start.kl.k3, CREEP_LEAST_K3) and now.exceeds(start, factor)
        if self.steps < 2 * window or not is_raised:
            self._creep = None
        elif self._creep:
            self._creep.last_step = step
            self._creep.after = now.kl.k3
        elif self.steps - self._steps_at_jump >= window:
            self._creep = Rise("creep", step, step, start.kl.k3, now.kl.k3)
            self.rises.append(self._creep)
