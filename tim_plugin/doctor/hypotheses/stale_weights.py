"""One side runs weights from before an update."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tim_plugin.doctor.findings import Finding, Side
from tim_plugin.doctor.lab import WEIGHTS, Change, Lab, Pass
from tim_plugin.doctor.search import Fit

CAUSE = "stale_weights"
FIX = (
    "Repair the weight sync: check that it runs after every update and reaches every replica, that waking from sleep "
    "does not reload the checkpoint, and that a LoRA adapter is sent and used, or merged with "
    "actor_rollout_ref.model.lora.merge=true."
)
# Where a capture does not say how far the engine may lag, it may stand still for this many of the trainer's versions.
_PATIENCE = 8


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


def from_steps(steps: Mapping[int, tuple[int, float, float]], noise_k3: float) -> Finding | None:
    """From each step's tokens, k3 and mean gap: the two sides agreed, and then parted."""
    onset = next((step for step, (_, k3, _) in steps.items() if k3 > noise_k3), None)
    before = [gap for step, (_, _, gap) in steps.items() if onset is not None and 0 <= step < onset]
    if not before:
        return None
    after = [gap for _, k3, gap in steps.values() if k3 > noise_k3]
    if np.median(after) < 4 * min(before[0], np.median(before)):
        return None
    evidence = (
        f"The two sides agreed at first (mean |d| {before[0]:.2g}), and parted by step {onset} "
        f"({np.median(after):.2g}), as they do when the engine stops getting updates."
    )
    return Finding(CAUSE, "engine", 1 - min(before) / np.median(after), evidence, FIX)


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
