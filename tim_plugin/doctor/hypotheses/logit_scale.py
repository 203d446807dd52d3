"""The model's config scales the logits, and one side leaves that out or does it twice."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.hypotheses.model_setting import fix_for
from tim_plugin.doctor.rescore.lab import HEAD, Change, Lab
from tim_plugin.doctor.rescore.search import Fit

CAUSE = "logit_scale"


@dataclass(frozen=True)
class Rescale(Change):
    is_left_out: bool
    stage = HEAD

    def process(self, lab: Lab, logits: Tensor) -> Tensor:
        return logits / lab.head.scale if self.is_left_out else logits * lab.head.scale

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        key, what = lab.head.scale_key, "left out" if self.is_left_out else "applied twice"
        return f"the logit scale ({key}={lab.declared[key]:g}) is {what}", fix_for(side, key)


def trials(fit: Fit) -> Iterator[Change]:
    return map(Rescale, (True, False) if fit.lab.head.scale != 1 else ())
