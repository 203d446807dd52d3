"""One side penalises tokens that have already appeared, or rules some out."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.rescore.lab import PENALTY, Change, Lab
from tim_plugin.doctor.rescore.search import Fit
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import TINY, Table

CAUSE = "logits_processor"
_FIX = (
    "Turn the penalty off: actor_rollout_ref.rollout.repetition_penalty=1.0, and no presence or frequency penalty in "
    "the agent loop's requests or the model's generation_config.json."
)
_LEAST_TOKENS = 16  # of each kind, for a mean to tell
_LEAST_LOSS, _MOST = 0.02, 0.65  # repeated tokens lose more than rounding takes, and clearly more than half of them do
_STRAY = 0.1  # the share of the gap that rounding may put on the wrong side of 0
_MOST_GAIN = 0.5  # a few banned tokens do not hold the 40% of the mass that a larger gain needs
_FACTORS, _OFFSETS = (0.5, 3.0), (-2.5, 2.5)  # a little beyond the penalties in use


def from_shape(table: Table) -> Finding | None:
    lengths = np.array([len(row.token_ids) for row in table.rows])
    ids = np.concatenate([row.token_ids for row in table.rows], dtype=np.int64)
    seen = np.ones(len(ids), bool)
    seen[np.unique(ids + np.repeat(np.arange(len(lengths)) << 32, lengths), return_index=True)[1]] = False
    repeated = seen[(lengths.cumsum() - lengths)[table.row] + table.position]
    again, new = table.d[repeated & table.uncertain], table.d[~repeated & table.uncertain]
    if min(len(again), len(new)) < _LEAST_TOKENS:
        return None
    # A penalty takes from repeated tokens, and every new one gains by it.
    if again.mean() < _LEAST_LOSS or (again > 0).mean() < _MOST or _share_above_0(new) > _STRAY:
        return None
    evidence = (
        f"The engine gives less than the trainer to tokens that have appeared before (mean d {again.mean():+.2f}), "
        f"and more to new ones ({new.mean():+.2f})."
    )
    return Finding(CAUSE, "engine", table.share((table.d > 0) == repeated), evidence, _FIX)


def _share_above_0(values: Array) -> float:
    return values.clip(min=0).sum() / max(np.abs(values).sum(), TINY)


def from_excess(excess: Array, side: Side, share: float) -> Finding | None:
    """`excess` is a side's log-probs less the model's. Tokens that are ruled out leave their mass to all others."""
    if _share_above_0(-excess) > _STRAY or np.median(excess) > _MOST_GAIN:
        return None
    evidence = (
        f"The {side} gives nearly every token more than the model does ({excess.mean():+.2g} on average), as when "
        "other tokens are ruled out, and no top-p, top-k or min-p that was tried fits."
    )
    fix = "Remove any bad words, logit bias, minimum length or grammar from that side, or apply it on both."
    return Finding(CAUSE, side, share, evidence, fix, tested=True)


@dataclass(frozen=True)
class Penalty(Change):
    """As vLLM defines them. Some engines leave the prompt out of the repetition penalty."""

    kind: str
    with_prompt: bool
    value: float
    stage = PENALTY

    def process(self, lab: Lab, logits: Tensor) -> Tensor:
        if (key := (CAUSE, self.with_prompt)) not in lab.memo:
            lab.memo[key] = _seen(lab, self.with_prompt)
        place, counts = lab.memo[key]
        seen = logits[place]
        if self.kind == "repetition":
            seen = torch.where(seen > 0, seen / self.value, seen * self.value)
        else:
            seen = seen - self.value * (counts.to(seen.device) if self.kind == "frequency" else 1)
        return logits.index_put(place, seen)

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        return f"a {self.kind} penalty of {self.value:.2f} is applied", _FIX


def _seen(lab: Lab, with_prompt: bool) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The places in the logits of the ids that came before each token, and how often each did."""
    parts = []
    for index, (row, position) in enumerate(zip(lab.table.row, lab.table.position, strict=True)):
        start = 0 if with_prompt else position - lab.table.offset[index]
        ids, counts = np.unique(lab.token_ids[row][start:position], return_counts=True)
        parts.append(np.stack([np.full(len(ids), index), ids, counts]))
    tokens, ids, counts = torch.from_numpy(np.concatenate(parts, 1))
    return (tokens, ids), counts


def trials(fit: Fit) -> Iterator[Change]:
    for with_prompt in (True, False):
        yield from fit.tune(functools.partial(Penalty, "repetition", with_prompt), 1.0, _FACTORS)
    for kind in ("presence", "frequency"):
        yield from fit.tune(functools.partial(Penalty, kind, False), 0.0, _OFFSETS)
