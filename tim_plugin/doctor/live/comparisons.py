"""How far apart the passes of a live diagnosis are, beside what rounding gives."""

import functools
from typing import Any

import numpy as np

from tim_plugin.data.diagnoses import Phase
from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.live.experiments import Experiments
from tim_plugin.doctor.live.sides import FedInput, Scores
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import TINY, wild_tokens
from tim_plugin.doctor.thresholds import MATCH_TOLERANCE, REPRODUCED_SHARE

# Less than `MATCH_TOLERANCE` will do where a module differs too, or the same pass is run twice.
WITH_MODULE = 1.3
NEGLIGIBLE = 2e-3  # a mean |d| whose k3 is a hundredth of a healthy run's
_WILD_AT_MOST = 10  # a distance leaves out at most 1 token in so many


def distance(left: Array, right: Array) -> float:
    """Returns mean |d|, without the few tokens that one flipped expert can throw far."""
    gaps = np.sort(np.nan_to_num(np.abs(left - right), nan=1e3, posinf=1e3))
    wild = wild_tokens(len(gaps), _WILD_AT_MOST)
    return float(gaps[: len(gaps) - wild].mean())


class Comparisons:
    """Each size is a mean |d|.

    Attributes:
        rounding: what noise as large as rounding gives.
        unrepeatable: how far two equal passes of the trainer are apart, if that is more. Otherwise 0.
        noise: the larger of the two, and `run_noise` that at the run's temperature.
        gap: between the step's own log-probs.
        fits: those of each side, against the trainer's hidden states through the checkpoint's head.
    """

    def __init__(self, experiments: Experiments) -> None:
        self.experiments = experiments
        self.columns = experiments.columns
        self.table = experiments.table
        self.rounding = max(distance(self.columns["shaken"], self.columns["alone"]), NEGLIGIBLE)
        self.noise = self.rounding
        self.unrepeatable = self.differ("batch", "again", WITH_MODULE)
        self.noise = max(self.rounding, self.unrepeatable)
        # Errors in the logits grow as the temperature falls.
        self._magnification = experiments.temperature / self.table.info.effective_temperature
        self.run_noise = self.noise * max(self._magnification, 1)
        self.gap = max(distance(self.table.rollout, self.table.trainer), TINY)
        self.fits: dict[Side, Fit] = {}
        self.memo: dict[object, Any] = {}

    def differ(self, left: str, right: str, tolerance: float = MATCH_TOLERANCE) -> float:
        """Returns two columns' distance if that is beyond the noise, and otherwise 0."""
        if left not in self.columns or right not in self.columns:
            return 0.0
        found = distance(self.columns[left], self.columns[right])
        return found if found > tolerance * self.noise else 0.0

    @property
    def is_erratic(self) -> bool:
        """Returns whether a trainer that does not repeat itself is even further off in a third pass.

        Dropout can wreck a whole row now and then. Two passes then understate the noise, and none is a reference.
        """
        return bool(self.unrepeatable and self.differ("batch", "alone"))

    def share(self, size: float) -> float:
        return min(size * self._magnification / self.gap, 1.0)

    def differs_in(self, phase: Phase) -> bool:
        """Returns whether a module differs. In a trainer that does not repeat itself, that says nothing."""
        location = self.experiments.location
        return location is not None and location.phase == phase and not self.unrepeatable

    @property
    def prefill_gap(self) -> float:
        return self.differ("prefill", "alone", WITH_MODULE if self.differs_in("prefill") else MATCH_TOLERANCE)

    @property
    def prefill_evidence(self) -> str:
        return (
            f"By prefill the engine is a mean |d| of {self.prefill_gap:.2g} from the trainer, where rounding gives "
            f"{self.noise:.2g}."
        )

    @property
    def decode_gap(self) -> float:
        """Returns the gap between new tokens' log-probs as the engine decodes them, and by its prefill."""
        found = distance(*self.experiments.decoded) if self.experiments.decoded else 0.0
        return found if found > MATCH_TOLERANCE * self.rounding else 0.0

    @functools.cached_property
    def plain(self) -> Scores:
        """Returns the trainer's model on a mask and positions of our own, with what was wrong with its own."""
        return self.experiments.score(self.experiments.lines, hidden_ids=())

    def from_inputs(self, wrong: FedInput, cause: str, what: str, fix: str) -> Finding | None:
        """Blames this input if the trainer was fed it wrongly, and matches the engine with the right one."""
        if not self.prefill_gap or wrong not in (self.plain.inputs or ()):
            return None
        left = distance(self.experiments.column(self.plain.log_probs), self.columns["prefill"])
        if left > max(REPRODUCED_SHARE * self.prefill_gap, self.noise):
            return None
        evidence = (
            f"The trainer's model is given {what}. With plain inputs, its mean |d| from the engine falls from "
            f"{self.prefill_gap:.2g} to {left:.2g}."
        )
        return Finding(cause, "trainer", 1 - left / self.prefill_gap, evidence, fix, setting=cause)
