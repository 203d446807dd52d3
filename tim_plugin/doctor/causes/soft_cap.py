"""One side bounds the logits with another tanh than the model's config gives, or with none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.causes.model_setting import fix_for
from tim_plugin.doctor.rescore.changes import Change, Description, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer

NAME = "soft_cap"
_KEY = "final_logit_softcapping"
_USUAL_CAPS = (15.0, 30.0, 50.0)
_SATURATED = 1 - 1e-7  # the last float32 below 1
_FACTORS = (0.2, 8.0)  # of the declared cap. Far beyond that, a cap is as good as none
_ALIKE = 0.8  # another cap has to leave less than this of the distance that no cap leaves


@dataclass(frozen=True)
class Recap(Change):
    """The cap that was used, over the declared one."""

    factor: float
    stage = Stage.HEAD

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        assert scorer.head.cap
        uncapped = (logits / scorer.head.cap).clamp(-_SATURATED, _SATURATED).atanh() * scorer.head.cap
        cap = self.factor * scorer.head.cap
        return uncapped if cap == math.inf else (uncapped / cap).tanh() * cap

    def describe(self, scorer: Scorer, side: Side) -> Description:
        key = scorer.head.cap_key
        cap = scorer.declared[scorer.head.cap_key]
        if self.factor == math.inf:
            what = "left out"
        else:
            what = f"{self.factor * cap:.3g} instead"
        return Description(f"the soft cap on the logits ({key}={cap:g}) is {what}", fix_for(side, key), key)


@dataclass(frozen=True)
class AddedCap(Change):
    cap: float
    stage = Stage.HEAD

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        return (logits / self.cap).tanh() * self.cap

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"the logits are capped softly at {self.cap:g}, where the config has no cap"
        return Description(when, fix_for(side, _KEY), _KEY)


def trials(fit: Fit) -> Iterator[Change]:
    if not fit.scorer.head.cap:
        yield from map(AddedCap, _USUAL_CAPS)
        return
    yield (uncapped := Recap(math.inf))
    for change in fit.tune(Recap, 1.0, _FACTORS):
        if fit.adding(change).distance < _ALIKE * fit.adding(uncapped).distance:
            yield change


CAUSE = Cause(NAME, trials=trials, cost=Cost.LOGITS, order=2)
