"""What a live diagnosis and `locate` conclude, as a capture stores it."""

from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import ConfigDict

from tim_plugin.data.findings import Finding

Phase = Literal["prefill", "decode"]

# Characters: the longest bar, and one that just reaches what precision explains.
_BAR = 40
_BAR_AT_ONE = 8

_LEAST_SHARE = 0.005


@dataclass(frozen=True)
class Location:
    """`module` is the first whose output differs by more than precision explains, from token `position` on.

    `layers` has each layer's largest difference over what precision explains, in the order in which they run.
    """

    module: str | None
    position: int | None = None
    phase: Phase | None = None
    error: float = 0.0
    explained: float = 0.0
    layers: dict[str, float] = field(default_factory=dict)
    tokens: int = 0

    @property
    def summary(self) -> str:
        if self.module is None:
            return f"No module differs by more than its precision explains, on {self.tokens} tokens."
        if self.phase == "decode":
            when = "in decode, and not in prefill"
        else:
            when = "in prefill"
        return (
            f"The first module that differs is {self.module}, {when}, from position {self.position}: by "
            f"{self.error:.1%} given equal inputs, where precision explains {self.explained:.1%}."
        )

    def bars(self) -> dict[str, float]:
        """Returns each layer's bar, as a share of the longest. They grow with the root, so that 1 and 25 both fit."""
        return {name: min(max(ratio, 0) ** 0.5 * _BAR_AT_ONE / _BAR, 1.0) for name, ratio in self.layers.items()}

    def __str__(self) -> str:
        width = max(map(len, self.layers), default=0)
        lines = [self.summary, "", "Difference by layer. Precision explains what lies left of the |."]
        for name, share in self.bars().items():
            bar = ("#" * round(share * _BAR)).ljust(_BAR)
            lines.append(f"  {name:<{width}}  {bar[:_BAR_AT_ONE]}|{bar[_BAR_AT_ONE:]} {self.layers[name]:.1f}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Part:
    """A share of the batch's k3, and its source. With `fix`, a k3 of `expected` is left."""

    source: str
    k3: float
    fix: str
    expected: float


@dataclass(frozen=True)
class LiveDiagnosis:
    """`settings` has each that differs, with its value in the checkpoint, the engine and the trainer."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)

    step: int
    k3: float
    findings: list[Finding] = field(default_factory=list)
    split: list[Part] = field(default_factory=list)
    location: Location | None = None
    settings: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    untested: list[str] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0
    seconds: float = 0.0

    @property
    def causes(self) -> list[Finding]:
        """Returns the findings that have a name and account for some of the gap."""
        return [finding for finding in self.findings if finding.share and finding.is_named]

    @property
    def dated_findings(self) -> list[Finding]:
        asked = f"Measured in the live run at step {self.step}."
        return [replace(finding, evidence=f"{asked} {finding.evidence}") for finding in self.findings]

    @property
    def parts(self) -> list[Part]:
        """Returns the parts of the split that are worth a line."""
        return [part for part in self.split if self.share(part) >= _LEAST_SHARE] or self.split[:1]

    def share(self, part: Part) -> float:
        return part.k3 / self.k3 if self.k3 > 0 else 0.0
