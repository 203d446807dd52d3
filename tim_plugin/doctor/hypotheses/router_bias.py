"""One side rounds the routers' bias to bfloat16. Its values are large and close, so other experts win."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from tim_plugin.data.findings import Side
from tim_plugin.doctor.rescore.lab import Change, Lab, Pass, replaced
from tim_plugin.doctor.rescore.search import Fit

CAUSE = "router_bias"
FIX = (
    "Keep the routers' bias (e_score_correction_bias or expert_bias) in float32 on both sides and in the weight sync: "
    "a cast of the whole model, or FSDP's buffer_dtype, rounds it. ++tim.routing_replay=true makes the trainer follow "
    "the engine's choice of experts meanwhile."
)
_NAME = re.compile(r"(correction_bias|expert_bias)$")


def biases(model: nn.Module) -> list[Tensor]:
    return [values for name, values in (*model.named_buffers(), *model.named_parameters()) if _NAME.search(name)]


def is_rounded(values: Tensor) -> bool:
    return rounded(values).equal(values)


def rounded(values: Tensor) -> Tensor:
    return values.bfloat16().to(values.dtype)


@dataclass(frozen=True)
class RoundedBias(Change):
    rounds = True

    def prepare(self, lab: Lab, run: Pass) -> None:
        run.contexts.append(replaced(biases(run.model), rounded))

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        return "the router bias is rounded to bfloat16", FIX


def trials(fit: Fit) -> Iterator[Change]:
    if not all(map(is_rounded, biases(fit.lab.model))):
        yield RoundedBias()
