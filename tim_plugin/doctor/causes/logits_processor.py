"""One side penalises tokens that have already appeared, or bans or favours some."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, Pattern
from tim_plugin.doctor.rescore.changes import Change, Description, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import TINY, Table

NAME = "logits_processor"
_FIX = (
    "Turn the penalty off: actor_rollout_ref.rollout.repetition_penalty=1.0, and no presence or frequency penalty in "
    "the agent loop's requests or the model's generation_config.json."
)
_FIX_BIAS = (
    "Remove the bad words, logit bias or minimum length from that side's requests and generation_config.json, or "
    "apply them on both sides."
)
_BIASES = np.array([-np.inf, *np.arange(-10, 10.1, 0.25)])
_MOST_BIASED = 8
_CANDIDATES = 24  # tokens that are tried for each of those
_BIAS_PROGRESS = 0.9
_LEAST_TOKENS = 16  # of each kind, for a mean to tell

# Repeated tokens lose more than rounding takes, and clearly more than half of them do.
_LEAST_LOSS = 0.02
_MOST = 0.65

_STRAY = 0.1  # the share of the gap that rounding may put on the wrong side of 0

# A little beyond the penalties in use.
_FACTORS = (0.5, 3.0)
_OFFSETS = (-2.5, 2.5)


def pattern(table: Table) -> Finding | None:
    if table.info.unmatched_quantization and not table.is_large:  # a flatter policy repeats itself less too
        return None
    lengths = np.array([len(row.token_ids) for row in table.rows])
    ids = np.concatenate([row.token_ids for row in table.rows], dtype=np.int64)
    seen = np.ones(len(ids), bool)
    seen[np.unique(ids + np.repeat(np.arange(len(lengths)) << 32, lengths), return_index=True)[1]] = False
    repeated = seen[(lengths.cumsum() - lengths)[table.row] + table.position]
    again = table.d[repeated & table.uncertain]
    new = table.d[~repeated & table.uncertain]
    if min(len(again), len(new)) < _LEAST_TOKENS:
        return None
    # A penalty takes from repeated tokens, and every new one gains by it.
    if again.mean() < _LEAST_LOSS or (again > 0).mean() < _MOST or _share_above_0(new) > _STRAY:
        return None
    evidence = (
        f"The engine gives less than the trainer to tokens that have appeared before (mean d {again.mean():+.2f}), "
        f"and more to new ones ({new.mean():+.2f})."
    )
    return Finding(NAME, "engine", table.share((table.d > 0) == repeated), evidence, _FIX)


def _share_above_0(values: Array) -> float:
    return values.clip(min=0).sum() / max(np.abs(values).sum(), TINY)


@dataclass(frozen=True)
class Penalty(Change):
    """The penalties are as vLLM defines them. Some engines leave the prompt out of the repetition penalty."""

    kind: str
    with_prompt: bool
    value: float
    stage = Stage.PENALTY

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        if (key := (NAME, self.with_prompt)) not in scorer.memo:
            scorer.memo[key] = _seen(scorer, self.with_prompt)
        place, counts = scorer.memo[key]
        seen = logits[place]
        if self.kind == "repetition":
            seen = torch.where(seen > 0, seen / self.value, seen * self.value)
        else:
            seen = seen - self.value * (counts.to(seen.device) if self.kind == "frequency" else 1)
        return logits.index_put(place, seen)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(
            f"a {self.kind} penalty of {self.value:.2f} is applied", _FIX, f"{self.kind}_penalty={self.value:.2f}"
        )


def _seen(scorer: Scorer, with_prompt: bool) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Returns the places in the logits of the ids that came before each token, and how often each did."""
    parts = []
    for index, (row, position) in enumerate(zip(scorer.table.row, scorer.table.position, strict=True)):
        start = 0 if with_prompt else position - scorer.table.offset[index]
        ids, counts = np.unique(scorer.token_ids[row][start:position], return_counts=True)
        parts.append(np.stack([np.full(len(ids), index), ids, counts]))
    tokens, ids, counts = torch.from_numpy(np.concatenate(parts, 1))
    return (tokens, ids), counts


@dataclass(frozen=True)
class Bias(Change):
    """What is added to the logits of some ids, after the temperature. -inf bans an id."""

    biases: tuple[tuple[int, float], ...]
    stage = Stage.PENALTY

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        added = logits.new_zeros(logits.shape[1])
        for token, bias in self.biases:
            added[token] += bias * scorer.temperature
        return logits + added

    def describe(self, scorer: Scorer, side: Side) -> Description:
        parts = []
        for token, bias in self.biases:
            if bias == -np.inf:
                parts.append(f"token {token} is banned")
            else:
                parts.append(f"token {token} has a bias of {bias * scorer.temperature:+.2g}")
        return Description(", and ".join(parts), _FIX_BIAS, "logit_bias")


def _biases(fit: Fit) -> Iterator[Change]:
    """A bias b on token v moves every log-prob by -log(1 + p(v) (e^b - 1)), and that of v by b as well.

    Ids are picked one by one. Among a whole vocabulary some id fits any one token, so each has to help in two rows.
    """
    table = fit.scorer.table
    chosen: tuple[tuple[int, float], ...] = ()
    for _ in range(_MOST_BIASED):
        trial = fit.adding(Bias(chosen)) if chosen else fit
        residual = trial.target - trial.scores
        probs = fit.scorer.logits(tuple(own for own in trial.setups[0] if own.stage < Stage.SOFTMAX)).softmax(-1).cpu()
        best = _BIAS_PROGRESS * np.abs(residual).sum()
        found = None
        for token in _likely_ids(probs, residual, table.token_ids):
            mass = probs[:, token].double().numpy()[:, None].clip(max=1 - 1e-7)
            moves = np.where(table.token_ids[:, None] == token, _BIASES, 0) - np.log1p(mass * np.expm1(_BIASES))
            left = np.abs(residual[:, None] - moves)
            column = int(left.sum(0).argmin())
            gains = table.row_sums(np.abs(residual) - left[:, column])
            if left[:, column].sum() < best and gains.max() < _BIAS_PROGRESS * gains.sum():
                best = left[:, column].sum()
                found = token, float(_BIASES[column])
        if found is None:
            break
        chosen += (found,)
    if chosen:
        yield Bias(chosen)


def _likely_ids(probs: Tensor, residual: Array, sampled: Array) -> list[int]:
    """Returns the ids whose probability follows the residual best, and the sampled ones that hold the most of it."""
    lost_mass = torch.from_numpy(-np.expm1(-residual.clip(-1, None))).float()
    follows = (lost_mass @ probs).abs() / probs.norm(dim=0).clamp(min=0.01)
    held = np.bincount(sampled, np.abs(residual))
    return [*follows.topk(min(_CANDIDATES, len(follows))).indices.tolist(), *held.argsort()[-_CANDIDATES:].tolist()]


def trials(fit: Fit) -> Iterator[Change]:
    for with_prompt in (True, False):
        yield from fit.tune(functools.partial(Penalty, "repetition", with_prompt), 1.0, _FACTORS)
    for kind in ("presence", "frequency"):
        yield from fit.tune(functools.partial(Penalty, kind, False), 0.0, _OFFSETS)
    if fit.distance > fit.noise:
        yield from _biases(fit)


CAUSE = Cause(NAME, patterns=(Pattern(pattern, rank=70, in_small_gaps=True),), trials=trials, cost=Cost.LOGITS, order=5)
