"""One side rounds the routers' bias to bfloat16. Its values are large and close, so other experts win."""

from collections.abc import Iterator
from dataclasses import dataclass

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.live.settings import compare_settings
from tim_plugin.doctor.live.sides import ROUTER_BIAS
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.edits import (
    replaced,
)
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.hf.routers import in_bfloat16, router_biases

NAME = "router_bias"
FIX = (
    "Keep the routers' bias (e_score_correction_bias or expert_bias) in float32 on both sides and in the weight sync: "
    "a cast of the whole model, or FSDP's buffer_dtype, rounds it. ++tim.routing_replay=true makes the trainer follow "
    "the engine's choice of experts meanwhile."
)


@dataclass(frozen=True)
class RoundedBias(Change):
    rounds = True

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.contexts.append(replaced(router_biases(run.model), in_bfloat16))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description("the router bias is rounded to bfloat16", FIX, ROUTER_BIAS)


def trials(fit: Fit) -> Iterator[Change]:
    if not all(in_bfloat16(bias).equal(bias) for bias in router_biases(fit.scorer.model)):
        yield RoundedBias()


def in_prefill(compared: Comparisons) -> Finding | None:
    found = compare_settings(compared)
    if not found or found.key != ROUTER_BIAS:
        return None
    return found.as_finding(NAME, FIX)


CAUSE = Cause(NAME, trials=trials, order=1, from_live={"prefill": in_prefill})
