"""The trainer does not repeat itself: dropout or router jitter is active when it scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from tim_plugin.data.findings import Finding
from tim_plugin.doctor.rescore.lab import Change, Lab, Pass
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table
from tim_plugin.hf.dropout import dropout_rates
from tim_plugin.hf.types import Model
from tim_plugin.log import progress

CAUSE = "dropout"
_OPENING = 32  # rows of one prompt part ways long before this many sampled tokens
_PAIRS, _CONTRAST = 6, 5  # the trainer's twins differ this many times as much as the engine's
_SHARE = 0.5  # of the gap on those tokens. Noise alone gives about 1.4
_RATES = (0.1, 0.05, 0.2)  # tried where the config has none, since a launch can override it
_PASSES, _ROUGHLY, _ALIKE = 6, 1.6, 1.3  # one pass has to be off by roughly as much, and several by much the same
_FOLLOWS = 0.5  # dropout also shifts each token by its own amount, which the trainer has to follow half as well


def fix_for(keys: list[str]) -> str:
    overrides = " ".join(f"++actor_rollout_ref.model.override_config.{key}=0.0" for key in keys)
    return (
        f"Turn dropout and router jitter off in the trainer, an adapter's too{': ' * bool(keys)}{overrides}. "
        "Score in evaluation mode."
    )


def _twins(table: Table) -> tuple[Array, Array]:
    """Pairs of tokens of one step that are the same, and have the same context."""
    first: dict[tuple[int | None, bytes], int] = {}
    pairs = []
    for index in np.flatnonzero((table.turn == 0) & (table.offset < _OPENING)).tolist():
        row = table.rows[table.row[index]]
        twin = first.setdefault((row.step, row.token_ids[: table.position[index] + 1].tobytes()), index)
        if twin != index and table.uncertain[index]:
            pairs.append((twin, index))
    left, right = np.array(pairs, int).reshape(-1, 2).T
    return left, right


def from_shape(table: Table) -> Finding | None:
    left, right = _twins(table)
    if len(left) < _PAIRS:
        return None
    engine, trainer = (np.abs(side[left] - side[right]).mean() for side in (table.rollout, table.trainer))
    if trainer <= _CONTRAST * engine or trainer <= _SHARE * max(table.gap[right].mean(), table.gap.mean()):
        return None
    evidence = (
        f"The trainer does not repeat itself. On {len(left)} pairs of tokens with the same context, its log-probs "
        f"differ by {trainer:.2g} on average, and the engine's by {engine:.2g}. Dropout is the commonest reason; rows "
        "that see their neighbours in a pack look alike."
    )
    return Finding(CAUSE, "trainer", 1 - engine / trainer, evidence, fix_for([]))


@dataclass(frozen=True)
class Dropout(Change):
    rates: tuple[tuple[str, float], ...]
    seed: int

    def prepare(self, lab: Lab, run: Pass) -> None:
        run.contexts += [lab.variants.applied(dict(self.rates)), _training(run.model, self.seed)]


@contextmanager
def _training(model: Model, seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            model.train()
            yield
        finally:
            model.eval()


def from_noise(lab: Lab, trainer: Array, whole: Table, share: float, may_have_moved: bool) -> Finding | None:
    """Whether the trainer's log-probs pass for one more run of the model with dropout.

    Weights that have moved on from the model's scatter much alike. If they `may_have_moved`, only twins in `whole`
    or the config's own rates count.
    """
    twins = from_shape(whole)
    if not twins and len(_twins(whole)[0]) >= _PAIRS:
        return None
    rates = dropout_rates(lab.model.config.get_text_config())
    declared = {key: rate for key, rate in rates.items() if rate}
    guesses = [{key: rate} for rate in _RATES for key in rates] + [dict.fromkeys(rates, _RATES[0])] * (len(rates) > 1)
    if may_have_moved and not twins:
        guesses = []
    shift = trainer - lab.scores()
    for guess in progress([*filter(None, [declared]), *guesses], "Trying dropout", "rate"):
        passes = (lab.scores((Dropout(tuple(guess.items()), seed),)) - lab.scores() for seed in range(_PASSES))
        first = next(passes)
        if 1 / _ROUGHLY < np.abs(first).mean() / np.abs(shift).mean() < _ROUGHLY and _is_one_of(shift, first, *passes):
            named = ", ".join(f"{key}={rate:g}" for key, rate in guess.items())
            evidence = (
                f"The engine matches the model, and the trainer scatters around it (mean |d| {np.abs(shift).mean():.2g}"
                f") as the model does in training mode with dropout ({named}). Such a trainer does not repeat itself."
            )
            return Finding(CAUSE, "trainer", share, evidence, fix_for(list(guess)), tested=True)
    return None


def _is_one_of(shift: Array, *shifts: Array) -> bool:
    """Each pass is held against the mean of the others, and `shift` against the same means."""
    others = (np.sum(shifts, 0) - shifts) / (len(shifts) - 1)
    theirs, ours = np.abs(shifts - others).mean(), np.abs(shift - others).mean()
    follows = [np.mean(np.sign(each) * others) for each in (shifts, shift)]
    return bool(1 / _ALIKE < ours / theirs < _ALIKE and follows[1] > _FOLLOWS * follows[0])
