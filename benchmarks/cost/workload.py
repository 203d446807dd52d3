"""The training steps that are costed, the card that they are scaled to, and what each part reports."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.fixtures.shapes import Shape
from tests.fixtures.traffic import Traffic
from tim_plugin.data.routes import RouteLayout

# An H100 SXM's data sheet, of which kernels are taken to reach this share.
_BYTES_PER_SECOND, _FLOPS_16_BIT, _FLOPS_32_BIT, _EFFICIENCY = 3.35e12, 989e12, 67e12, 0.7
# What an eager torch call costs the host, however small it is.
_CALL_SECONDS = 8e-6
# Generous for a large MoE: the tokens that one sequence gets each second, and the share of the card's peak in training.
_DECODED_PER_SECOND, _TRAINING_EFFICIENCY = 100, 0.4
# In tokens.
MICRO_BATCH = 32_768


@dataclass(frozen=True)
class Workload:
    """One step. `sampled` tokens are spread over `rows`, each after a `prompt`. Engines share the trainer's GPUs."""

    name: str
    shape: Shape
    gpus: int
    engine_ranks: int  # of one engine
    rows: int = 4096
    prompt: int = 256
    longest: int = 32_768
    sampled: int = 20_000_000

    @property
    def tokens(self) -> int:
        return self.sampled + self.rows * self.prompt

    @property
    def engines(self) -> int:
        return self.gpus // self.engine_ranks

    @property
    def layout(self) -> RouteLayout:
        shape = self.shape
        return RouteLayout(tuple(range(shape.layers)), shape.layers, shape.experts, shape.top_k)

    @property
    def step_seconds(self) -> float:
        """A step as quick as it could well be, which makes the plugin's share as large: no sync, reward or waiting.

        The longest row is decoded, and then each token takes a recompute and an update: four times a forward pass.
        """
        return self.longest / _DECODED_PER_SECOND + 4 * self.recompute_seconds

    @property
    def recompute_seconds(self) -> float:
        """One forward pass over the batch."""
        shape = self.shape
        attention = 2 * shape.hidden * shape.head_width * (shape.heads + shape.kv_heads)
        experts = 3 * shape.hidden * shape.intermediate * shape.top_k
        active = shape.layers * (attention + experts) + shape.hidden * shape.vocabulary
        return 2 * active * self.tokens / (self.gpus * _FLOPS_16_BIT * _TRAINING_EFFICIENCY)


WORKLOADS = (
    Workload("Qwen3-30B-A3B", Shape(151_936, 2048, 768, 48, 32, 4, 128, experts=128, top_k=8), 64, 4),
    Workload("Qwen3-235B-A22B", Shape(151_936, 4096, 1536, 94, 64, 4, 128, experts=128, top_k=8), 256, 16),
)


class Cost(NamedTuple):
    """What one part adds to a step, in the process that takes longest. `basis` starts "measured" or "scaled".

    A part that runs `beside` the rollout or the update takes a core's time, and does not hold up the step.
    """

    part: str
    seconds: float
    peak_bytes: float
    moved_bytes: float
    basis: str
    beside: bool = False


class Growth(NamedTuple):
    """A part's cost in `unit`, at its usual size and with ten times as much of `what`."""

    part: str
    what: str
    unit: str
    usual: float
    tenfold: float


def gpu_seconds(traffic: Traffic) -> float:
    """Counts as time on an H100. The host's calls overlap with the card's work, so the slower of the two counts."""
    rates = {torch.float32: _FLOPS_32_BIT, torch.float64: _FLOPS_32_BIT}
    arithmetic = sum(flops / rates.get(dtype, _FLOPS_16_BIT) for dtype, flops in traffic.flops.items())
    return max((arithmetic + traffic.moved / _BYTES_PER_SECOND) / _EFFICIENCY, traffic.calls.total() * _CALL_SECONDS)
