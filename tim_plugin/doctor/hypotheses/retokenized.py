"""The trainer's tokens are not those that the engine saw: text was decoded and encoded again."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.rescore.lab import TOKENS, Change, Lab, Pass, vocabulary
from tim_plugin.doctor.rescore.search import Fit
from tim_plugin.doctor.table import Table

CAUSE = "retokenized"
_FIX = (
    "Pass token ids between the engine and the trainer, and never encode sampled text or earlier turns again. "
    "++tim.token_passthrough=true names the first token that differs."
)
_TURNS, _ONSET = 5, 8  # of the gap after to that before: more for an onset, which is chosen to split the gap
_PEAK, _WILD = 0.99, 4  # a row goes wrong at its first gap above a quarter of this quantile
_CLEAN, _TAIL = 0.1, 4  # an onset needs a clean start, as a share of what follows, and a few tokens after it


def from_shape(table: Table) -> Finding | None:
    """A row is clean up to the first token that differs, and no later token has the same context."""
    first, later = table.level(table.turn == 0), table.level(table.turn > 0)
    if later > _TURNS * first:
        evidence = f"First turns are clean (median |d| {first:.2g}), and later turns are not ({later:.2g})."
        return Finding(CAUSE, "unknown", table.share(table.turn > 0) * (1 - first / later), evidence, _FIX)

    onsets = np.full(len(table.rows), np.inf)
    wild = table.gap > np.quantile(table.gap, _PEAK) / _WILD
    np.minimum.at(onsets, table.row[wild], table.position[wild])
    after = table.position >= table.spread(onsets)
    before = ~after & table.spread(np.isfinite(onsets))
    low, high, rows = table.level(before), table.level(after), np.isfinite(onsets).sum()
    if not high > _ONSET * low or before.sum() < _CLEAN * after.sum() or after.sum() < _TAIL * rows:
        return None
    evidence = f"{rows} rows are clean up to some token (median |d| {low:.2g}), and wrong from there on ({high:.2g})."
    return Finding(CAUSE, "unknown", table.share(after) * (1 - low / high), evidence, _FIX)


@dataclass(frozen=True)
class FirstToken(Change):
    """A chat template and a tokenizer may each add a start token. None drops the row's first."""

    added: int | None
    stage = TOKENS

    def prepare(self, lab: Lab, run: Pass) -> None:
        for index in range(len(run.rows)):
            if self.added is not None:
                run.prepend(index, np.array([self.added]))
            else:
                run.token_ids[index], run.added[index] = run.token_ids[index][1:], run.added[index] - 1
                if run.routes:
                    run.routes[index] = run.routes[index][1:]
        run.positions = None

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        return "the prompt " + ("lacks its first token" if self.added is None else "has one more start token"), _FIX


def trials(fit: Fit) -> Iterator[Change]:
    start = getattr(fit.lab.model.config, "bos_token_id", None)
    if isinstance(start, int) and 0 <= start < vocabulary(fit.lab.model):
        yield FirstToken(start)
    if fit.lab.table.position.min() > 1:
        yield FirstToken(None)
