"""The model's config scales the logits, and one side leaves that out or does it twice."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.causes.model_setting import fix_for
from tim_plugin.doctor.rescore.changes import Change, Description, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer

NAME = "logit_scale"


@dataclass(frozen=True)
class Rescale(Change):
    is_left_out: bool
    stage = Stage.HEAD

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        if self.is_left_out:
            return logits / scorer.head.scale
        return logits * scorer.head.scale

    def describe(self, scorer: Scorer, side: Side) -> Description:
        key = scorer.head.scale_key
        what = "left out" if self.is_left_out else "applied twice"
        return Description(f"the logit scale ({key}={scorer.declared[key]:g}) is {what}", fix_for(side, key), key)


def trials(fit: Fit) -> Iterator[Change]:
    return map(Rescale, (True, False) if fit.scorer.head.scale != 1 else ())


CAUSE = Cause(NAME, trials=trials, cost=Cost.LOGITS, order=1)
