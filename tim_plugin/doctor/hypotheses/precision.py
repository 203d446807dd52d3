"""One side holds its weights or its KV cache in fewer bits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.levels import Jump
from tim_plugin.doctor.rescore.lab import Change, Lab, Pass, replaced
from tim_plugin.doctor.rescore.search import Fit
from tim_plugin.hf.precision import UNQUANTIZED, quantize

CAUSE = "precision"
FIX = (
    "If the quantisation is not meant, turn it off: actor_rollout_ref.rollout.quantization=null, and the engine's "
    "kv_cache_dtype=auto. If it is meant, the gap still biases the gradient: turn on a correction, such as +tim=tis, "
    "with the thresholds that `tim calibrate` proposes."
)
FIX_ROUNDING = (
    "Have the trainer's forward pass use the engine's type, or give both sides float16, which keeps three more bits: "
    "actor_rollout_ref.rollout.dtype=float16. Until then turn on a correction, such as +tim=tis, with the thresholds "
    "that `tim calibrate` proposes."
)
_FP8_MAX, _GROUP = torch.finfo(torch.float8_e4m3fn).max, 128  # the usual number of weights that share a scale
_ABOUT = 10  # two sizes of error are alike within this factor


def from_quantization(scheme: str, excess: str) -> Finding:
    evidence = f"{excess} The engine runs in {scheme!r}, which can explain that, and does not make it harmless."
    return Finding(CAUSE, "engine", 1, evidence, FIX)


def from_first_update(jump: Jump) -> Finding:
    """A checkpoint that was saved in 16 bits loses nothing to rounding until it has been updated."""
    evidence = (
        f"{jump}, with the first update, and the guard verified the engine's weights. So it goes when the trainer "
        "computes in float32 and small updates are lost in the engine's rounding. A stale prefix cache starts there "
        "too: --model and --earlier tell the two apart."
    )
    return Finding(CAUSE, "engine", 1 - np.sqrt(jump.before / jump.after), evidence, FIX_ROUNDING)


def _rounded(values: Tensor, kind: str, per: str) -> Tensor:
    if per == "none":
        return values.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).to(values.dtype)
    if per == "group" and values.shape[-1] % _GROUP == 0:
        return _rounded(values.unflatten(-1, (-1, _GROUP)), kind, "row").flatten(-2)
    if per == "tensor":
        return quantize(values.flatten(-2), kind).view_as(values)
    return quantize(values, kind, -2 if per == "column" else -1)


@dataclass(frozen=True)
class Weights(Change):
    kind: str
    per: str
    rounds = True

    def prepare(self, lab: Lab, run: Pass) -> None:
        weights = [w for name, w in run.model.named_parameters() if w.dim() > 1 and not UNQUANTIZED.search(name)]
        run.contexts.append(replaced(weights, lambda values: _rounded(values, self.kind, self.per).to(values.dtype)))

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        scales = "no scale" if self.per == "none" else f"a scale for each {self.per}"
        return f"the weights are rounded to {self.kind}, with {scales}", FIX


@dataclass(frozen=True)
class Cache(Change):
    rounds = True

    def prepare(self, lab: Lab, run: Pass) -> None:
        run.edit_cache = lambda _, keys, values: (_rounded(keys, "fp8", "none"), _rounded(values, "fp8", "none"))

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        return "the KV cache is rounded to fp8", FIX


def trials(fit: Fit) -> Iterator[Change]:
    # GPT-2's Conv1D stores its matrices transposed.
    is_transposed = any(type(module).__name__ == "Conv1D" for module in fit.lab.model.modules())
    finest, *others = ("column",) * is_transposed + ("row", "tensor")
    changes: dict[Change, list[Change]] = {
        Weights("fp8", finest): [*(Weights("fp8", per) for per in (*others, "none")), Cache()],
        Weights("int4", finest): [Weights("int4", per) for per in (*others, "group")],
        Weights("int8", finest): [Weights("int8", per) for per in others],
    }
    for first, variants in changes.items():
        yield first
        # Other scales give errors of a like size, so they are worth a pass only if that size is about right.
        if 1 / _ABOUT < np.abs(fit.adding(None, first).scores() - fit.scores()).mean() / fit.distance() < _ABOUT:
            yield from variants
