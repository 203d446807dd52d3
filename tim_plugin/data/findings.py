"""What the judge concludes, and the incidents that a run records."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

Side = Literal["engine", "trainer", "unknown"]
# The kinds of evidence, strongest first.
Basis = Literal["proof", "live", "rescoring", "pattern"]
# A gap is only reported by the doctor. The guard also tells of a suspicion, and `guard: stop` ends the run on a fault.
Severity = Literal["gap", "suspicion", "fault"]
UNKNOWN = "unknown"
_CAPTIONS = {
    "proof": "proved",
    "live": "shown in the live run",
    "rescoring": "shown by rescoring",
    "pattern": "from the capture",
}


@dataclass(frozen=True)
class Finding:
    """One cause of a gap, or a gap whose cause is `UNKNOWN`.

    Attributes:
        share: the part of the gap, the mean of |d|, that it accounts for.
        setting: the key or the value that reproduces the side, if there is one.
        module: the first that differs between the two sides, where a live diagnosis found it.
        suspects: causes that some of the evidence points to, and that were not shown.
        ruled_out: causes that were tried, and did not reproduce the side.
        tested: whether it rests on more than a pattern.
    """

    cause: str
    side: Side
    share: float
    evidence: str
    fix: str
    basis: Basis = "pattern"
    severity: Severity = "fault"
    setting: str | None = None
    module: str | None = None
    suspects: tuple[str, ...] = ()
    ruled_out: tuple[str, ...] = ()
    tested: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "share", round(min(max(float(self.share), 0.0), 1.0), 4))
        object.__setattr__(self, "tested", self.basis != "pattern")

    @property
    def is_named(self) -> bool:
        return self.cause != UNKNOWN

    @property
    def caption(self) -> str:
        side = "side unknown" if self.side == "unknown" else f"in the {self.side}"
        if self.basis == "proof":
            return f"{side}, {_CAPTIONS[self.basis]}"
        return f"{side}, {self.share:.0%} of the gap, {_CAPTIONS[self.basis]}"


@dataclass
class Incident:
    """A finding that held for the batches of `first_step` to `last_step`. It is `open` if it held at the run's end.

    One that is `repaired` was put right before its step's update, and spoilt no batch.
    """

    finding: Finding
    first_step: int
    last_step: int
    state: Literal["open", "repaired", "passed"] = "open"

    def covers(self, step: int | None) -> bool:
        return step is not None and self.first_step <= step <= self.last_step

    @property
    def steps(self) -> str:
        if self.first_step == self.last_step:
            return f"step {self.first_step}"
        return f"steps {self.first_step} to {self.last_step}"

    def as_json(self) -> dict[str, object]:
        return {
            "first_step": self.first_step,
            "last_step": self.last_step,
            "state": self.state,
            "cause": self.finding.cause,
            "side": self.finding.side,
            "severity": self.finding.severity,
            "evidence": self.finding.evidence,
            "fix": self.finding.fix,
        }


def in_words(findings: Iterable[Finding]) -> str:
    parts = []
    for finding in findings:
        if finding.is_named:
            parts.append(f"Likely cause: {finding.cause}. {finding.evidence} Fix: {finding.fix}")
        else:
            parts.append(f"The cause is unknown. {finding.evidence} Try next: {finding.fix}")
    return " ".join(parts)


def strength(finding: Finding) -> int:
    """Returns the strength of its evidence: higher is stronger."""
    return -get_args(Basis).index(finding.basis)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Sorts proofs first, then an infinite gap, and then the rest by share."""
    return sorted(findings, key=lambda found: (found.basis != "proof", found.cause != "non_finite", -found.share))
