"""One side runs weights from before an update: all of them, or some."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, RunHistory
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.edits import (
    edited_weights,
    kind_of,
    layer_of,
    weights_of,
)
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array

NAME = "stale_weights"
FIX = (
    "Repair the weight sync: check that it runs after every update and reaches every replica, that waking from sleep "
    "does not reload the checkpoint, and that a LoRA adapter is sent and used, or merged with "
    "actor_rollout_ref.model.lora.merge=true."
)
# Where a capture does not say how far the engine may lag, it may stand still for this many of the trainer's versions.
_PATIENCE = 8
# The layers are tried in this many runs, which takes in the stages of most pipelines.
_LAYER_RUNS = 12
# Some of the weights move the log-probs by no more than this many times what all of them do.
_PART_OF_WHOLE = 2


def from_history(history: RunHistory) -> Finding | None:
    if found := _from_versions(history.least_lag, history.info.max_lag):
        return found
    if not history.rise or history.is_verified:
        return None
    evidence = "The two sides agreed at first and then diverged, as they do when the engine stops getting updates."
    return Finding(NAME, "unknown", 1, evidence, FIX)


def _from_versions(least_lag: Mapping[int, int], max_lag: int | None) -> Finding | None:
    """Works from the least lag of any token at each trainer version, and the most that the run allows."""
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
    return Finding(NAME, "engine", 1.0, evidence, FIX, "proof")


def _fix(side: Side) -> str:
    if side == "engine":
        return FIX
    return "Check that the recompute runs on the current policy, with its adapter on."


@dataclass(frozen=True)
class Earlier(Change):
    name: str
    stage = Stage.MODEL
    per_row = True  # one replica of several

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.model = scorer.reference.earlier[self.name]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"the weights are those of {self.name}", _fix(side), self.name)


@dataclass(frozen=True)
class PartlyEarlier(Change):
    """The `weights`, which make up these `groups`, are those of an earlier checkpoint."""

    name: str
    groups: tuple[str, ...]
    weights: frozenset[str]
    stage = Stage.WEIGHTS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        old = weights_of(scorer.reference.earlier[self.name])

        def edit(name: str, weight: Tensor) -> Tensor | None:
            return old[name].data.to(weight.dtype) if name in self.weights else None

        run.contexts.append(edited_weights(run.model, edit))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"some weights are those of {self.name} ({', '.join(self.groups)})", _fix(side), self.name)


def _in_words(layers: Array) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    return f"layers {layers[0]} to {layers[-1]}"


def _groupings(names: Collection[str]) -> Iterator[dict[str, list[str]]]:
    """Groups by kind of weight, and by runs of layers. Those outside the layers stand alone in both."""
    layers = sorted({layer for name in names if (layer := layer_of(name)) is not None})
    runs = np.array_split(layers, min(len(layers), _LAYER_RUNS)) if layers else []
    run_of: dict[int | None, str] = {layer: _in_words(run) for run in runs for layer in run.tolist()}
    for keys in (map(kind_of, names), (run_of.get(layer_of(name), name) for name in names)):
        groups = defaultdict(list)
        for name, key in zip(names, keys, strict=True):
            groups[key.removesuffix(".weight").removesuffix(".bias")].append(name)
        yield groups


def _parts(fit: Fit, name: str) -> Iterator[Change]:
    """Small updates add up, so each group's effect is measured alone, and least squares says which are stale."""
    ours = weights_of(fit.scorer.model)
    theirs = weights_of(fit.scorer.reference.earlier[name])
    moved = [key for key, weight in ours.items() if key in theirs and not weight.equal(theirs[key].to(weight))]
    for groups in _groupings(moved):

        def stale(chosen: Collection[str], groups: Mapping[str, list[str]] = groups) -> Change:
            return PartlyEarlier(name, tuple(sorted(chosen)), frozenset(key for part in chosen for key in groups[part]))

        if len(groups) < 2:
            continue
        effects = np.stack([fit.effect(stale([group])) for group in groups], 1)
        amounts = np.linalg.lstsq(effects, fit.worst_residual, rcond=None)[0]
        fitted = {group for group, amount in zip(groups, amounts, strict=True) if amount > 1 / 2}
        chosen = min([fitted, *({group} for group in groups)], key=lambda chosen: fit.preview(stale(chosen)))
        for group in groups:
            if fit.preview(stale(chosen)) * np.abs(fit.worst_residual).mean() > fit.noise:
                chosen = min(chosen, chosen ^ {group}, key=lambda chosen: fit.preview(stale(chosen)))
        if 0 < len(chosen) < len(groups):
            yield stale(chosen)


def trials(fit: Fit) -> Iterator[Change]:
    if fit.is_verified:
        return
    whole = [Earlier(name) for name in fit.scorer.reference.earlier]
    yield from whole
    if not fit.has_departed or fit.distance <= fit.noise / 2:
        return
    residual = np.abs(fit.worst_residual).mean()
    fitting = [change for change in whole if residual < _PART_OF_WHOLE * np.abs(fit.effect(change)).mean()]
    if fitting:
        nearest = min(fitting, key=fit.preview)
        yield from _parts(fit, nearest.name)


CAUSE = Cause(NAME, trials=trials, cost=Cost.FEW_PASSES, from_history=from_history)
