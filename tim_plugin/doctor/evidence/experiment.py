"""What rescoring and a live diagnosis both hand to the judge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tim_plugin.data.findings import Basis, Finding, Side
from tim_plugin.doctor.table import Table

AFTER_EXPERIMENTS = (
    "Look at the worst trajectories with --html, and at any code that handles log-probs after the model. A live "
    "diagnosis finds the first module that differs: '++tim.diagnose.steps=[1]'."
)


@dataclass(frozen=True)
class Departure:
    """A side that is further from the reference than rounding explains, and holds `share` of the gap.

    Attributes:
        table: the engine's log-probs and the trainer's, or the reference's in place of one, to look for patterns in.
        candidates: the changes that bring the reference nearest to it, from a mean |d| of `size` to `left`.
        spread: the mean |d| that the best constant would leave.
        rounding_effect: by how much those of the candidates that round move the reference.
        suspects: causes that something points to, with what that is.
    """

    side: Side
    share: float
    evidence: str
    fix: str = AFTER_EXPERIMENTS
    table: Table | None = None
    candidates: Sequence[Finding] = ()
    size: float = 0.0
    left: float = 0.0
    spread: float = math.inf
    rounding_effect: float = 0.0
    suspects: Sequence[Finding] = ()
    ruled_out: Sequence[str] = ()
    module: str | None = None


@dataclass
class Experiment:
    """An experiment on some rows of one step, whose mean |d| is `gap`.

    The causes in `shown` reproduce a side to within rounding.
    """

    basis: Basis
    step: int | None
    gap: float
    shown: list[Finding] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)

    @property
    def step_key(self) -> int:
        return -1 if self.step is None else self.step
