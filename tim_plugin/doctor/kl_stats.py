"""The size of a gap, and when one is clearly larger than another."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.thresholds import JUMP_FACTOR, NEGLIGIBLE_K3

_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class KLStats:
    """The sum of k3 and of its square over some tokens, without the worst: one flipped expert can throw a token far."""

    tokens: int
    total: float
    squares: float

    @classmethod
    def of(cls, k3: Array) -> "KLStats":
        rest = np.delete(k3, k3.argmax())
        return cls(len(rest), float(rest.sum()), float(rest @ rest))

    @classmethod
    def pooled(cls, parts: Iterable["KLStats"]) -> "KLStats":
        tokens, total, squares = np.sum([(0, 0, 0), *((part.tokens, part.total, part.squares) for part in parts)], 0)
        return cls(int(tokens), float(total), float(squares))

    @property
    def k3(self) -> float:
        return self.total / max(self.tokens, 1)

    @property
    def variance(self) -> float:
        """Returns the variance of one token's k3. Few tokens understate it, so it is at least that of a normal d."""
        return max(self.squares / max(self.tokens, 1) - self.k3**2, 2 * self.k3**2)

    def times(self, factor: float) -> "KLStats":
        return KLStats(self.tokens, self.total * factor, self.squares * factor**2)

    def exceeds(self, usual: "KLStats", factor: float = JUMP_FACTOR) -> bool:
        if not usual.tokens or self.k3 <= max(factor * usual.k3, NEGLIGIBLE_K3):
            return False
        standard_error = math.sqrt(usual.variance * (1 / self.tokens + 1 / usual.tokens))
        return self.k3 - usual.k3 > _STANDARD_ERRORS * standard_error
