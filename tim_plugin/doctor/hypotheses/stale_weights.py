"""One side runs weights from before an update."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.rescore.lab import WEIGHTS, Change, Lab, Pass
from tim_plugin.doctor.rescore.search import Fit
from tim_plugin.doctor.table import Means

CAUSE = "stale_weights"
FIX = (
    "Repair the weight sync: check that it runs after every update and reaches every replica, that waking from sleep "
    "does not reload the checkpoint, and that a LoRA adapter is sent and used, or merged with "
    "actor_rollout_ref.model.lora.merge=true."
)
# Where a capture does not say how far the engine may lag, it may stand still for this many of the trainer's versions.
_PATIENCE = 8
# The run's own first step is a better measure of its noise than any fixed limit, given enough tokens.
_GROWTH, _ENOUGH_TOKENS, _TIGHTER = 4, 150, 6


def from_versions(least_lag: Mapping[int, int], max_lag: int | None) -> Finding | None:
    """From the least lag of any token at each trainer version, and the most that the run allows."""
    if not least_lag:
        return None
    last = max(least_lag)
    newest = last - least_lag[last]
    if max_lag is None:
        since = min(version for version, lag in least_lag.items() if version - lag == newest)
        if last - since <= _PATIENCE:
            return None
    elif least_lag[last] <= max_lag:
        last = next((version for version in sorted(least_lag) if least_lag[version] > max_lag), -1)
        if last < 0:
            return None
    evidence = f"The engine reports weights of version {last - least_lag[last]} when the trainer is at version {last}."
    return Finding(CAUSE, "engine", 1.0, evidence, FIX)


def parted(steps: Means, noise_k3: float) -> list[int]:
    """From each step's tokens, k3 and mean gap: those that are far off, if the first step was not."""
    if not steps or min(steps) < 0 or steps[min(steps)][1] > noise_k3:
        return []
    tokens, _, first = steps[min(steps)]
    return [
        step
        for step, (count, k3, gap) in steps.items()
        if gap > _GROWTH * first and k3 > noise_k3 / (_TIGHTER if min(count, tokens) >= _ENOUGH_TOKENS else 1)
    ]


def from_steps(steps: Means, noise_k3: float) -> Finding | None:
    if not (later := parted(steps, noise_k3)):
        return None
    before, after = steps[min(steps)][2], np.median([steps[step][2] for step in later])
    evidence = (
        f"The two sides agreed at first (mean |d| {before:.2g}), and parted by step {later[0]} ({after:.2g}), "
        "as they do when the engine stops getting updates."
    )
    return Finding(CAUSE, "engine", 1 - before / after, evidence, FIX)


@dataclass(frozen=True)
class Earlier(Change):
    name: str
    stage = WEIGHTS
    per_row = True  # one replica of several

    def prepare(self, lab: Lab, run: Pass) -> None:
        run.model = lab.earlier[self.name]

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        fix = FIX if side == "engine" else "Check that the recompute runs on the current policy, with its adapter on."
        return f"the weights are those of {self.name}", fix


def trials(fit: Fit) -> Iterator[Change]:
    return map(Earlier, fit.lab.earlier)
