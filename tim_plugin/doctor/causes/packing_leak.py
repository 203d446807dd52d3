"""Rows that are packed into one sequence attend to the rows before them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Pattern
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer, vocabulary
from tim_plugin.doctor.table import Table

NAME = "packing_leak"
FIX = (
    "Give the attention kernel each row's boundaries (position_ids that restart at 0, or cu_seqlens), with a kernel "
    "that honours them. Until then, turn packing off: actor_rollout_ref.model.use_remove_padding=false."
)
_MOST_ADDED = 8192  # tokens before a row, which bounds a pass
_CONTRAST = 3  # of later rows' gap to first rows', beyond what healthy rows differ by

# A pack's first row is far cleaner than the worst, and a true neighbour halves a gap.
_UNEVEN = 5
_EXPLAINED = 0.5


def pattern(table: Table) -> Finding | None:
    """The first row of a pack has no one to attend to."""
    packed = table.spread([row.pack is not None for row in table.rows])
    follows = packed & table.spread([bool(row.neighbours) for row in table.rows])
    first = table.level(packed & ~follows)
    later = table.level(follows)
    if not later > _CONTRAST * first:
        return None
    evidence = f"The first row of each pack is clean (median |d| {first:.2g}), and the rest are not ({later:.2g})."
    return Finding(NAME, "trainer", table.share(follows) * (1 - first / later), evidence, FIX)


@dataclass(frozen=True)
class Leak(Change):
    """Up to `rows` rows come before each one, and its positions restart or run on."""

    rows: int
    restart: bool
    stage = Stage.TOKENS
    per_row = True

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        positions = []
        for index, row in enumerate(run.rows):
            parts = [*scorer.rows[row].neighbours[-self.rows :], run.token_ids[index]]
            before = np.concatenate(parts)[: -len(parts[-1])][-_MOST_ADDED:]
            run.splice(index, 0, 0, before.clip(max=vocabulary(scorer.model) - 1))
            positions.append(np.concatenate([np.arange(len(part)) for part in parts])[-len(run.token_ids[index]) :])
        run.positions = positions if self.restart else None

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description("each row also attends to the rows packed before it", FIX)


def trials(fit: Fit) -> Iterator[Change]:
    table = fit.scorer.table
    most = max(len(row.neighbours) for row in table.rows)
    if any(row.pack is not None for row in table.rows):
        yield from (Leak(most, restart) for restart in (True, False) if most)
        return
    # With no packs named, the file's order is a guess. Longer packs are dear, and tried only if pairs explain a row.
    errors = table.row_means(fit.errors)
    if not most:
        return
    if errors.max() <= _UNEVEN * errors.min():  # every row follows another, unless the first is not among these
        yield from (Leak(count, restart) for count in dict.fromkeys((1, most)) for restart in (True, False))
        return
    for restart in (True, False):
        yield Leak(1, restart)
        if (table.row_means(fit.adding(Leak(1, restart)).errors) < _EXPLAINED * errors).any():
            yield from (Leak(count, restart) for count in range(2, most + 1))


def in_trainer(compared: Comparisons) -> Finding | None:
    size = compared.differ("batch", "alone")
    if not size:
        return None
    evidence = (
        f"A sequence's log-probs depend on the rest of its batch: by a mean |d| of {size:.2g}, where rounding gives "
        f"{compared.noise:.2g}. Rows attend to their neighbours or to padding, or their position ids continue from "
        "the previous row."
    )
    return Finding(NAME, "trainer", compared.share(size), evidence, FIX)


CAUSE = Cause(NAME, patterns=(Pattern(pattern, rank=40),), trials=trials, order=3, from_live={"trainer": in_trainer})
