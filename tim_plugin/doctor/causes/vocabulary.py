"""One side normalises over more or fewer entries than the vocabulary has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.rescore.changes import Change, Description, Setup, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array

NAME = "vocabulary"
_FIX = (
    "Take the softmax over exactly the config's vocab_size: mask the entries that pad the head, and reduce the "
    "normaliser over all tensor-parallel ranks."
)
_RANKS = (2, 4, 8)
_LOG_COUNTS = (-1.0, 14.0)  # of padding entries, whose logits are about 0


@dataclass(frozen=True)
class OwnShard(Change):
    """Each token is normalised within the part of the vocabulary that its rank holds."""

    ranks: int
    stage = Stage.PENALTY

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        shards = torch.arange(logits.shape[1], device=logits.device) // math.ceil(logits.shape[1] / self.ranks)
        return logits.masked_fill(shards != shards[scorer.tokens, None], -torch.inf)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"each token is normalised within its own of {self.ranks} shards", _FIX, "vocab_size")


@dataclass(frozen=True)
class FirstEntries(Change):
    count: int
    stage = Stage.PENALTY

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        return logits.index_fill(1, torch.arange(self.count, logits.shape[1], device=logits.device), -torch.inf)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"only about the first {self.count} ids have any probability", _FIX, "vocab_size")


@dataclass(frozen=True)
class Padded(Change):
    log_count: float
    stage = Stage.SOFTMAX

    def read(self, scorer: Scorer, logits: Tensor) -> Tensor:
        normaliser = logits.logsumexp(-1).logaddexp(logits.new_tensor(self.log_count))
        return logits.gather(1, scorer.tokens[:, None])[:, 0] - normaliser

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"the softmax takes in about {math.exp(self.log_count):.0f} more entries, with logits of 0"
        return Description(when, _FIX, "vocab_size")


@dataclass(frozen=True)
class CountedOnEachRank(Change):
    """Each rank holds all logits, and the normaliser is summed over the ranks as if they held shards."""

    ranks: int
    stage = Stage.SCORES

    def adjust(self, scorer: Scorer, scores: Array, earlier: Setup) -> Array:
        return scores - math.log(self.ranks)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"the softmax counts every entry {self.ranks} times, once a rank", _FIX, "vocab_size")


def trials(fit: Fit) -> Iterator[Change]:
    if fit.distance <= fit.noise:
        return
    yield from map(OwnShard, _RANKS)
    yield from map(CountedOnEachRank, _RANKS)
    size = fit.scorer.declared.get("vocab_size") or 0
    highest = int(fit.scorer.tokens.max())
    # A side that draws from the first entries alone has drawn no later id.
    edges = {size // ranks for ranks in _RANKS} | {1 << highest.bit_length(), highest + 1}
    yield from (FirstEntries(edge) for edge in sorted(edges) if highest < edge < size)
    yield from fit.tune(Padded, math.log(64), _LOG_COUNTS)


CAUSE = Cause(NAME, trials=trials, cost=Cost.LOGITS, order=8)
