"""What the doctor concludes."""

from dataclasses import dataclass
from typing import Literal

Side = Literal["engine", "trainer", "unknown"]


@dataclass(frozen=True)
class Finding:
    """`share` is the part of the gap, the mean of |d|, that this cause explains. `tested` means by rescoring."""

    cause: str
    side: Side
    share: float
    evidence: str
    fix: str
    tested: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "share", round(min(max(float(self.share), 0.0), 1.0), 4))

    @property
    def caption(self) -> str:
        side = "side unknown" if self.side == "unknown" else f"in the {self.side}"
        return f"{side}, {self.share:.0%} of the gap, {'shown by rescoring' if self.tested else 'from the capture'}"


def ranked(findings: list[Finding]) -> list[Finding]:
    """By share, but for an infinite gap, which comes first, and what has no name, which comes last."""
    return sorted(findings, key=lambda each: (each.cause != "non_finite", each.cause == "unknown", -each.share))
