"""`correct` against the formulas in float64, and beside the same formulas in plain float32 torch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.sheet import Arms, Sheet, named
from tests.fixtures.shapes import SIZES
from tim_plugin import Result, TimConfig, correct

# Tight enough that each correction acts on a good part of the batch.
_UPPER, _K3, _MOMENT, _DELTA = 1.1, 0.005, 0.005, 0.1
# Relative. float32 holds the difference of two log-probs to about 1e-7, and sums millions of them.
_TOLERANCE = 1e-4
# Two tokens whose values tie in float32 may fall on either side of a threshold.
_TIED_SHARE = 1e-5
_LEAST_EFFECT = 0.01
_REPEATS = 9


class Inputs(NamedTuple):
    rollout_log_probs: Tensor
    old_log_probs: Tensor
    log_probs: Tensor
    advantages: Tensor
    mask: Tensor

    @property
    def d(self) -> Tensor:
        return (self.old_log_probs - self.rollout_log_probs) * self.mask

    @property
    def k3(self) -> Tensor:
        d = self.d
        return d.expm1() - d

    def row_mean(self, values: Tensor) -> Tensor:
        return (values * self.mask).sum(1, keepdim=True) / self.mask.sum(1, keepdim=True)


def _inputs(sheet: Sheet) -> Inputs:
    """Ragged rows, whose mismatch and whose policy's drift grow from the first to the last."""
    rows, tokens = SIZES[sheet.device].batch
    growth = torch.linspace(0.01, 0.2, rows)[:, None]
    rollout = -2 - torch.rand(rows, tokens)
    old = rollout + torch.randn(rows, tokens) * growth
    mask = torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (rows, 1))
    return Inputs(*(each.to(sheet.device) for each in (rollout, old, old - growth, torch.randn(rows, 1), mask.long())))


def _m2po(batch: Inputs) -> Tensor:
    moments = batch.d.square()
    ascending = moments[batch.mask > 0].sort().values
    means = ascending.cumsum(0) / torch.arange(1, len(ascending) + 1, device=moments.device)
    return moments <= ascending[means <= _MOMENT][-1]


_CORRECTIONS: dict[str, tuple[dict[str, float], Callable[[Inputs], Tensor]]] = {
    "tis": ({"upper": _UPPER}, lambda batch: batch.d.exp().clamp(max=_UPPER)),
    "sequence_rejection": ({"threshold": _K3}, lambda batch: batch.row_mean(batch.k3) <= _K3),
    "m2po": ({"threshold": _MOMENT}, _m2po),
    "opsm": (
        {"delta": _DELTA},
        lambda batch: (batch.advantages >= 0) | (batch.row_mean(batch.rollout_log_probs - batch.log_probs) <= _DELTA),
    ),
}


def _plain(name: str, batch: Inputs) -> tuple[Tensor, dict[str, float]]:
    """The weights, and three of the metrics that `correct` reports."""
    d, tokens = batch.d, batch.mask.sum()
    metrics = {"k1": -d.sum() / tokens, "k3": batch.k3.sum() / tokens, "abs_diff_max": d.abs().max()}
    return _CORRECTIONS[name][1](batch) * batch.mask, {key: value.item() for key, value in metrics.items()}


def _ours(name: str, batch: Inputs) -> Callable[[], Result]:
    config = TimConfig.model_validate({"corrections": {name: _CORRECTIONS[name][0]}, "guard": "none"})
    return functools.partial(correct, config, **batch._asdict())


def accuracy(sheet: Sheet) -> None:
    batch = _inputs(sheet)
    for name in _CORRECTIONS:
        result, (weights, metrics) = _ours(name, batch)(), _plain(name, Inputs(*(each.double() for each in batch)))
        wrong, effect = (
            (~torch.isclose(each.double(), weights, rtol=_TOLERANCE, atol=0)).double().mean().item()
            for each in (result.weights, batch.mask)
        )
        sheet.at_most(f"{name}: share of wrong weights", wrong, _TIED_SHARE)
        sheet.above(f"control, {name}: share of wrong weights with no correction", effect, _LEAST_EFFECT)
    for key, truth in metrics.items():
        # k1 is a sum whose terms cancel, so its error is that of their size.
        scale = max(abs(truth), metrics["k3"])
        sheet.at_most(f"{key}: error", abs(result.metrics[f"tim/{key}"] - truth) / scale, _TOLERANCE)


def cost(sheet: Sheet) -> None:
    batch = _inputs(sheet)
    for name in _CORRECTIONS:
        arms: Arms = {"plain torch": functools.partial(_plain, name, batch), "correct": _ours(name, batch)}
        sheet.time(f"{name} on {' x '.join(map(str, batch.mask.shape))}", arms, _REPEATS)


STEPS = named(accuracy, cost)
