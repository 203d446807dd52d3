"""What one file says, in the order in which it says it."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tim_plugin.doctor.logs import names
from tim_plugin.errors import TimError

MAX_STEPS = 4_000_000
MAX_STEP_NUMBER = 10**12
MAX_BYTES = 8 << 30
MAX_LINE = 16 << 20
_LARGEST = 1e30  # so that sums stay within float32
_MISSING = array("f", [math.nan])


@dataclass
class LogFile:
    """A row for each logged step. In a column, NaN is a value that was not logged, and +inf one that is not finite.

    Attributes:
        has_steps: it logs steps, even if with none of the metrics that are read.
        saved: the steps whose checkpoints a console log names, in `checkpoint_folder`.
        is_bypass: a console log's config has veRL's bypass mode on.
    """

    path: Path
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    columns: "dict[str, array[float]]" = field(default_factory=lambda: defaultdict(lambda: array("f")))
    has_steps: bool = False
    saved: set[int] = field(default_factory=set)
    checkpoint_folder: Path | None = None
    is_bypass: bool = False
    notes: list[str] = field(default_factory=list)

    def add(self, step: int, values: Iterable[tuple[str, float]]) -> None:
        """A step that comes twice in a row is one row, and its later values count."""
        steps = self.steps
        if not steps or steps[-1] != step:
            if len(steps) == MAX_STEPS:
                raise TimError(f"{self.path} logs more than {MAX_STEPS:,} steps. Pass the part around the turn")
            steps.append(step)
        row = len(steps) - 1
        for name, value in values:
            column = self.columns[name]
            if len(column) != row:
                del column[row:]
                column.extend(_MISSING * (row - len(column)))
            column.append(value if abs(value) < _LARGEST else math.inf)

    def drop_superseded(self) -> frozenset[str]:
        """Returns the names that are still worth reading."""
        superseded = {name for name, better in names.SUPERSEDED.items() if better in self.columns}
        for name in superseded:
            self.columns.pop(name, None)
        return names.ALL - superseded

    def note_damage(self, count: int, what: str, first: str) -> None:
        if count:
            self.notes.append(f"{self.path}: torn or damaged {what} were left out: {count}, from {first} on.")


def is_step(value: float) -> bool:
    return 0 <= value < MAX_STEP_NUMBER and value % 1 == 0
