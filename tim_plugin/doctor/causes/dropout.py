"""The trainer does not repeat itself: dropout or router jitter is active when it scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from tim_plugin.data.findings import Finding
from tim_plugin.doctor.cause import Cause, Pattern, Residual
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.live.sides import DROPOUT
from tim_plugin.doctor.locate.sites import boundaries
from tim_plugin.doctor.rescore.changes import Change, Pass
from tim_plugin.doctor.rescore.edits import (
    edited_outputs,
)
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table
from tim_plugin.hf.dropout import dropout_rates
from tim_plugin.hf.types import Model
from tim_plugin.log import progress

NAME = "dropout"
_OPENING = 32  # rows of one prompt part ways long before this many sampled tokens

# The trainer's twins differ this many times as much as the engine's.
_PAIRS = 6
_CONTRAST = 5

_SHARE = 0.5  # of the gap on those tokens. Noise alone gives about 1.4
_RATES = (0.1, 0.05, 0.2)  # tried where the config has none, since a launch can override it
_AFTER_MLP = "dropout after each MLP"

# One pass has to be off by roughly as much, and several by much the same.
_PASSES = 6
_ROUGHLY = 1.6
_ALIKE = 1.3

_FOLLOWS = 0.5  # dropout also shifts each token by its own amount, which the trainer has to follow half as well


def fix_for(keys: list[str]) -> str:
    overrides = " ".join(f"++actor_rollout_ref.model.override_config.{key}=0.0" for key in keys)
    return (
        f"Turn dropout and router jitter off in the trainer, an adapter's too{': ' if keys else ''}{overrides}. "
        "Score in evaluation mode."
    )


def _twins(table: Table) -> tuple[Array, Array]:
    """Returns pairs of tokens of one step that are the same, and have the same context."""
    first: dict[tuple[int | None, bytes], int] = {}
    pairs = []
    for index in np.flatnonzero((table.turn == 0) & (table.offset < _OPENING)).tolist():
        row = table.rows[table.row[index]]
        twin = first.setdefault((row.step, row.token_ids[: table.position[index] + 1].tobytes()), index)
        if twin != index and table.uncertain[index]:
            pairs.append((twin, index))
    left, right = np.array(pairs, int).reshape(-1, 2).T
    return left, right


def pattern(table: Table) -> Finding | None:
    left, right = _twins(table)
    if len(left) < _PAIRS:
        return None
    engine, trainer = (np.abs(side[left] - side[right]).mean() for side in (table.rollout, table.trainer))
    if trainer <= _CONTRAST * engine or trainer <= _SHARE * max(table.gap[right].mean(), table.gap.mean()):
        return None
    evidence = (
        f"The trainer is not deterministic. On {len(left)} pairs of tokens with the same context, its log-probs "
        f"differ by {trainer:.2g} on average, and the engine's by {engine:.2g}. Dropout is the most common cause. "
        "Attention that leaks between packed rows has the same symptom."
    )
    return Finding(NAME, "trainer", 1 - engine / trainer, evidence, fix_for([]))


@dataclass(frozen=True)
class Dropout(Change):
    """`rates` are by the config's keys, or by `_AFTER_MLP` for dropout that no config has."""

    rates: tuple[tuple[str, float], ...]
    seed: int

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        rates = dict(self.rates)
        rate = rates.pop(_AFTER_MLP, 0.0)
        if rate:
            blocks = [site.module for site in boundaries([run.model]) if site.key.endswith("mlp")]
        else:
            blocks = []
        run.contexts.append(edited_outputs(blocks, lambda _, __, output: torch.dropout(output, rate, True)))
        run.contexts += [scorer.variants.applied(rates), _training(run.model, self.seed)]


@contextmanager
def _training(model: Model, seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            model.train()
            yield
        finally:
            model.eval()


def from_residual(residual: Residual) -> Finding | None:
    """Returns whether the trainer's log-probs pass for one more run of the model with dropout.

    Weights that have moved on from the model's scatter much alike. If they may have, only rows that share a prompt
    or the config's own rates count.
    """
    twins = pattern(residual.whole)
    if residual.side != "trainer" or (not twins and len(_twins(residual.whole)[0]) >= _PAIRS):
        return None
    fit = residual.fit
    rates = dropout_rates(fit.scorer.model.config.get_text_config())
    guesses = [{key: rate for key, rate in rates.items() if rate}]
    if twins or not residual.may_have_moved:
        guesses += [{key: rate} for rate in _RATES for key in (*rates, _AFTER_MLP)]
        guesses.append(dict.fromkeys(rates, _RATES[0]))
    shift = fit.target - fit.scores
    for guess in progress(list(filter(None, guesses)), "Trying dropout", "rate"):
        changes = [Dropout(tuple(guess.items()), seed) for seed in range(_PASSES)]
        if fit.preview(changes[0]) == np.inf:
            continue
        passes = (fit.adding(change).scores - fit.scores for change in changes)
        first = next(passes)
        if 1 / _ROUGHLY < np.abs(first).mean() / fit.distance < _ROUGHLY and _is_one_of(shift, first, *passes):
            named = ", ".join(f"{key}={rate:g}" for key, rate in guess.items())
            evidence = (
                f"The engine matches the model, and the trainer scatters around it (mean |d| {fit.distance:.2g}) as "
                f"the model does in training mode with dropout ({named}). Dropout elsewhere in the model has the same "
                "symptom."
            )
            fix = fix_for([key for key in guess if key != _AFTER_MLP])
            return Finding(NAME, "trainer", residual.share, evidence, fix, setting=named)
    return None


def _is_one_of(shift: Array, *shifts: Array) -> bool:
    """Each pass is held against the mean of the others, and `shift` against the same means."""
    others = (np.sum(shifts, 0) - shifts) / (len(shifts) - 1)
    theirs = np.abs(shifts - others).mean()
    ours = np.abs(shift - others).mean()
    follows = [np.mean(np.sign(values) * others) for values in (shifts, shift)]
    return bool(1 / _ALIKE < ours / theirs < _ALIKE and follows[1] > _FOLLOWS * follows[0])


def in_trainer(compared: Comparisons) -> Finding | None:
    fix = fix_for(compared.experiments.settings.get("trainer", {}).get(DROPOUT, []))
    if size := compared.unrepeatable:
        evidence = (
            f"The trainer is not deterministic: two passes over the same batch differ by a mean |d| of {size:.2g}, "
            f"where rounding gives {compared.rounding:.2g}. Dropout or other noise is active when it scores."
        )
        return Finding(NAME, "trainer", max(compared.share(size), 0.01), evidence, fix)
    if size := compared.differ("batch", "training"):
        evidence = (
            f"Dropout is active in the trainer's updates, and moves its log-probs by a mean |d| of {size:.2g}. The "
            "recompute runs without it, so k3 does not show this, but every policy ratio does."
        )
        return Finding(NAME, "trainer", 0, evidence, fix)
    return None


CAUSE = Cause(
    NAME,
    patterns=(Pattern(pattern, rank=50, is_conclusive=False),),
    from_residual=from_residual,
    from_live={"trainer": in_trainer},
)
