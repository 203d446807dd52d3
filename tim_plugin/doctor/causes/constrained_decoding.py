"""The engine samples under a grammar, and reports log-probs after its mask."""

from collections import Counter

import numpy as np

from tim_plugin.data.findings import Finding
from tim_plugin.doctor.cause import Cause, Pattern
from tim_plugin.doctor.table import TINY, Table

NAME = "constrained_decoding"
_FIX = (
    "The trainer knows nothing of the grammar. Give the tokens that it constrained mask 0, or have the engine report "
    "log-probs from before its mask, or sample without it (structured_outputs, json_schema, regex, a required tool "
    "call, allowed_token_ids)."
)

# d is the log of the mass that a mask keeps, and top-p and top-k keep more than 5% of it.
_STEERED = -3
_NARROWED = -1


# The share of the gap that may lie above 0, and must lie on those tokens.
_LEAST_TOKENS = 4
_STRAY = 0.05
_MOST = 0.4

_DISTINCT = 0.6  # a grammar steers to the same few tokens again and again
_SPREAD = 1  # top-k keeps little of a flat distribution too, but about as much at every token
_SHOWN = 8


def pattern(table: Table) -> Finding | None:
    table = table.where(table.finite)
    steered = table.d < _STEERED
    if steered.sum() < _LEAST_TOKENS or table.share(steered) < _MOST:
        return None
    if table.d[table.spread(table.row_sums(steered) > 0)].std() < _SPREAD:  # other rows may have no grammar
        return None
    above = table.d.clip(min=0).sum() / max(table.gap.sum(), TINY)
    ids = Counter(table.token_ids[steered].tolist())
    if above > _STRAY or len(ids) > _DISTINCT * steered.sum() or not _is_no_padding(table):
        return None
    masked = table.d < _NARROWED
    row = int(table.row[steered.argmax()])
    positions = table.position[masked & (table.row == row)].tolist()
    evidence = (
        f"The engine's log-probs are those after a mask, as under a grammar (constrained decoding): at {masked.sum()} "
        f"of {len(table)} tokens it kept {np.exp(np.median(table.d[masked])):.2g} of the mass (median), and "
        f"{(masked & (table.rollout == 0)).sum()} were forced. The most common ids there: "
        f"{', '.join((str(token) for token, _ in ids.most_common(_SHOWN)))}. In {table.rows[row].where}: tokens "
        f"{', '.join(map(str, positions[:_SHOWN]))}{', ...' if len(positions) > _SHOWN else ''}."
    )
    return Finding(NAME, "engine", 1 - 2 * above, evidence, _FIX)


def _is_no_padding(table: Table) -> bool:
    """Zeros alone may be filler. But filler narrows no choice, and does not open the answers of a sound engine."""
    is_zero = table.rollout == 0
    opening = (table.offset == 0) & (table.turn == 0)
    if (~is_zero & (table.d < _NARROWED)).sum() >= _LEAST_TOKENS:
        return True
    has_free_tokens = table.spread(table.row_sums(~is_zero) > 0)
    return bool(opening.any() and (is_zero & has_free_tokens)[opening].mean() > 1 / 2)


CAUSE = Cause(NAME, patterns=(Pattern(pattern, rank=30, in_small_gaps=True),))
