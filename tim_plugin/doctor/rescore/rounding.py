"""What ordinary 16-bit weights and arithmetic do to a model's log-probs, measured on the lab's tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tim_plugin.align.head import fp32_linear
from tim_plugin.doctor.levels import Level
from tim_plugin.doctor.rescore.lab import Change, Lab, Pass, Setup, replaced
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import k3_of
from tim_plugin.hf.widening import as_held

NO_GAP = 1e-4  # a mean |d| that float32 rounding alone can give
_FLOAT16 = 1 / 16  # of bfloat16's k3. Three more bits give 1/64, and this leaves room for its weights
_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Bfloat16(Change):
    """The weights are rounded. The arithmetic is in bfloat16 too if it `computes`, but for a run's float32 head."""

    computes: bool

    def prepare(self, lab: Lab, run: Pass) -> None:
        def rounded(weight: Tensor) -> Tensor:
            return weight.bfloat16() if self.computes else weight.bfloat16().to(weight.dtype)

        run.contexts.append(replaced(list(run.model.parameters()), rounded))
        if self.computes:
            run.contexts.append(as_held(run.model))
        head = run.model.get_output_embeddings()
        if self.computes and lab.settings.fp32_lm_head and isinstance(head, nn.Linear):
            run.contexts.append(head.register_forward_hook(lambda _, x, __: fp32_linear(x[0], head.weight, head.bias)))


class Rounding:
    """`noise` is the mean |d| between the model in float32 and in bfloat16.

    `bases` are the ways in which a healthy side may hold the weights: as they are, or rounded if that changes them.
    """

    def __init__(self, lab: Lab) -> None:
        low = torch.from_numpy(lab.scores((Bfloat16(True),)))
        for values in map(torch.from_numpy, (lab.table.rollout, lab.table.trainer)):
            if values.bfloat16().double().equal(values):  # this side's softmax is in bfloat16 too
                low = low.bfloat16().double()
        self.bases: list[Setup] = [()]
        if not all(weight.bfloat16().to(weight.dtype).equal(weight) for weight in lab.model.parameters()):
            self.bases.append((Bfloat16(False),))
        self._low, self._exact, self._rounded = low.numpy(), lab.scores(), lab.scores(self.bases[-1])
        self._arithmetic = Level.of(k3_of(self._low - self._rounded))
        self.noise = max(float(np.abs(self._low - self._exact).mean()), NO_GAP)

    def usual(self, values: Array, other: Array) -> Level:
        """The k3 that arithmetic alone may put between a side's log-probs and the model's, given the other side's."""
        is_finer = self.is_fine(values) or (self.is_fine(other) and self._lacks_rounding(values))
        return self._arithmetic.times(_FLOAT16 if is_finer else 1)

    def is_fine(self, values: Array) -> bool:
        """Whether a side is so near the model that it computes in float16 or float32."""
        nearest = min(Level.of(k3_of(scores - values)).k3 for scores in (self._exact, self._rounded))
        return nearest <= _FLOAT16 * self._arithmetic.k3

    def _lacks_rounding(self, values: Array) -> bool:
        """A side in bfloat16 follows what the rounding of the weights does, as the pass in bfloat16 does."""
        if len(self.bases) == 1:
            return False
        effect = self._rounded - self._exact
        expected, found = (_rank_correlation(effect, each - self._exact) for each in (self._low, values))
        return found < expected / 2 and expected - found > _STANDARD_ERRORS / np.sqrt(len(values))


def _rank_correlation(left: Array, right: Array) -> float:
    differences = (left.argsort().argsort() - right.argsort().argsort()).astype(float)
    return 1 - 6 * float(differences @ differences) / max(len(left) ** 3 - len(left), 1)
