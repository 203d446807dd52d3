"""A run's metrics over its steps, whether they come from its record or from a log."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tim_plugin.data.record import Record
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.thresholds import KL_SCALE, MetricScale

TITLES = {
    "reward": "reward",
    "mismatch": "mismatch",
    "entropy": "entropy",
    "length": "response length",
    "grad_norm": "gradient norm",
}
# A measure of the mismatch is taken over a worse one if it has this share of that one's steps.
ENOUGH_STEPS = 0.8


@dataclass(frozen=True)
class Curve:
    """One metric at rising steps. A value that was not finite is +inf."""

    steps: Array = field(default_factory=lambda: np.zeros(0, int))
    values: Array = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, values: Mapping[int, float]) -> "Curve":
        steps = sorted(values)
        return cls(np.array(steps, int), np.array([values[step] for step in steps], float))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: slice | Array) -> "Curve":
        return Curve(self.steps[index], self.values[index])

    def where(self, keep: Array) -> "Curve":
        return self if keep.all() else self[keep]

    def finite(self) -> "Curve":
        return self.where(np.isfinite(self.values))

    def count_before(self, step: int) -> int:
        return int(np.searchsorted(self.steps, step))


@dataclass(frozen=True)
class Mismatch:
    """The metric that stands for the mismatch.

    Attributes:
        resolution: what its last digit is worth, in a log that rounds. Otherwise 0.
        includes_updates: it also holds the policy's own change, as in an asynchronous run or under bypass.
    """

    name: str
    curve: Curve
    scale: MetricScale = KL_SCALE
    resolution: float = 0.0
    includes_updates: bool = False

    @property
    def digits(self) -> float:
        """Returns how many units of its last digit a typical value has."""
        if not self.resolution:
            return math.inf
        return round(float(np.median(self.curve.values)) / self.resolution, 1)

    @property
    def is_resolved(self) -> bool:
        """Returns whether a doubling of its typical value would show."""
        return self.digits >= 2


@dataclass(frozen=True)
class Curves:
    """`restarts` has the first step of each launch that went back over earlier steps."""

    reward: Curve = field(default_factory=Curve)
    entropy: Curve = field(default_factory=Curve)
    length: Curve = field(default_factory=Curve)
    grad_norm: Curve = field(default_factory=Curve)
    mismatch: Mismatch | None = None
    restarts: tuple[int, ...] = ()

    @classmethod
    def from_record(cls, record: Record) -> "Curves":
        def curve(name: str) -> Curve:
            non_finite = dict.fromkeys(record.series(f"{name}_non_finite"), math.inf)
            return Curve.of(record.series(name) | non_finite)

        k3 = curve("k3")
        on_policy = curve("k3_on_policy")
        mismatch = None
        if on_policy and len(on_policy) >= ENOUGH_STEPS * len(k3):
            mismatch = Mismatch("tim/k3_on_policy", on_policy)
        elif k3:
            may_lag = record.settings is not None and record.settings.info.max_lag != 0
            mismatch = Mismatch("tim/k3", k3, includes_updates=may_lag)
        return cls(curve("reward"), curve("entropy"), curve("length"), curve("grad_norm"), mismatch)

    @property
    def by_name(self) -> dict[str, Curve]:
        """Returns the curves that have a step, in the order of `TITLES`."""
        curves = {
            "reward": self.reward,
            "mismatch": self.mismatch.curve if self.mismatch else Curve(),
            "entropy": self.entropy,
            "length": self.length,
            "grad_norm": self.grad_norm,
        }
        return {name: curve for name, curve in curves.items() if curve}

    @property
    def span(self) -> tuple[int, int]:
        """Returns the first and the last step of any."""
        first = min((int(curve.steps[0]) for curve in self.by_name.values()), default=0)
        last = max((int(curve.steps[-1]) for curve in self.by_name.values()), default=0)
        return first, last
