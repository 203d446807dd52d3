"""The model's config bounds the logits with a tanh, and one side leaves that out or uses another bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.hypotheses.model_setting import fix_for
from tim_plugin.doctor.rescore.lab import HEAD, Change, Lab
from tim_plugin.doctor.rescore.search import Fit

CAUSE = "soft_cap"
_SATURATED = 1 - 1e-7  # the last float32 below 1
_FACTORS = (0.2, 8.0)  # of the declared cap. Far beyond that, a cap is as good as none
_ALIKE = 0.8  # another cap has to leave less than this of the distance that no cap leaves


@dataclass(frozen=True)
class Recap(Change):
    """The cap that was used, over the declared one."""

    factor: float
    stage = HEAD

    def process(self, lab: Lab, logits: Tensor) -> Tensor:
        assert lab.head.cap
        uncapped = (logits / lab.head.cap).clamp(-_SATURATED, _SATURATED).atanh() * lab.head.cap
        cap = self.factor * lab.head.cap
        return uncapped if cap == math.inf else (uncapped / cap).tanh() * cap

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        key, cap = lab.head.cap_key, lab.declared[lab.head.cap_key]
        what = "left out" if self.factor == math.inf else f"{self.factor * cap:.3g} instead"
        return f"the soft cap on the logits ({key}={cap:g}) is {what}", fix_for(side, key)


def trials(fit: Fit) -> Iterator[Change]:
    if fit.lab.head.cap:
        yield (uncapped := Recap(math.inf))
        for change in fit.tune(Recap, 1.0, _FACTORS):
            if fit.adding(None, change).distance() < _ALIKE * fit.adding(None, uncapped).distance():
                yield change
