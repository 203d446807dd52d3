"""One side reads other numbers from the right logits than each token's log-prob."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.rescore.changes import Change, Description, Setup, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer, token_log_probs
from tim_plugin.doctor.rows import Array

NAME = "wrong_log_probs"
_FIX = (
    "Take log_softmax of the logits once, in natural logarithms, and read it at the sampled id. Where a server returns "
    "several log-probs for a position, pick the entry by its token id and not by its rank."
)
_READINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "the likeliest token's": lambda logits, _: token_log_probs(logits, logits.argmax(-1)),
    "the raw logit": lambda logits, tokens: logits.gather(1, tokens[:, None])[:, 0],
    "the logit minus the largest logit": lambda logits, tokens: (
        logits.gather(1, tokens[:, None])[:, 0] - logits.amax(-1)
    ),
    "from a softmax that is taken twice": lambda logits, tokens: token_log_probs(logits.softmax(-1), tokens),
    "a logarithm to base 2": lambda logits, tokens: token_log_probs(logits, tokens) / math.log(2),
    "a logarithm to base 10": lambda logits, tokens: token_log_probs(logits, tokens) / math.log(10),
    "doubled, as by an all-reduce": lambda logits, tokens: token_log_probs(logits, tokens) * 2,
    "halved": lambda logits, tokens: token_log_probs(logits, tokens) / 2,
}


@dataclass(frozen=True)
class Reading(Change):
    what: str
    stage = Stage.SOFTMAX

    def read(self, scorer: Scorer, logits: Tensor) -> Tensor:
        return _READINGS[self.what](logits, scorer.tokens)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"each value is {self.what}", _FIX, self.what)


@dataclass(frozen=True)
class Accumulated(Change):
    stage = Stage.SCORES

    def adjust(self, scorer: Scorer, scores: Array, earlier: Setup) -> Array:
        rows = range(len(scorer.rows))
        return np.concatenate([scores[scorer.table.row == row].cumsum() for row in rows])

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description("each value is the sum of the log-probs so far", _FIX, "cumulative")


@dataclass(frozen=True)
class Floored(Change):
    floor: float
    stage = Stage.SCORES

    def adjust(self, scorer: Scorer, scores: Array, earlier: Setup) -> Array:
        return scores.clip(min=self.floor)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"log-probs are clamped at {self.floor:.3g}", _FIX, "floor")


def trials(fit: Fit) -> Iterator[Change]:
    if fit.distance > fit.noise:
        yield from map(Reading, _READINGS)
        yield Accumulated()
        if np.count_nonzero(fit.target == fit.target.min()) > 2:
            yield Floored(float(fit.target.min()))


CAUSE = Cause(NAME, trials=trials, cost=Cost.LOGITS, order=7)
