"""One side holds its weights or its KV cache in fewer bits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tim_plugin.data.findings import Finding, Side
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.cause import Cause, Residual, RunHistory
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.rounding import Quantized
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.table import TINY
from tim_plugin.doctor.thresholds import QUANTIZED_K3
from tim_plugin.hf.precision import QUANTIZATIONS
from tim_plugin.hf.quantization import FOREIGN_FORMATS, FORMATS, unscaled

NAME = "precision"
FIX = (
    "If the quantisation is not intended, turn it off: actor_rollout_ref.rollout.quantization=null, and the engine's "
    "kv_cache_dtype=auto. If it is intended, the gap still biases the gradient: turn on a correction, such as "
    "+tim@tim=tis, with the thresholds that `tim calibrate` proposes."
)
FIX_ROUNDING = (
    "Have the trainer's forward pass use the engine's type, or give both sides float16, which keeps three more bits: "
    "actor_rollout_ref.rollout.dtype=float16. Until then turn on a correction, such as +tim@tim=tis, with the "
    "thresholds that `tim calibrate` proposes."
)
# Another scheme of as many bits gives an error within this factor.
_ALIKE = 4
_SLIGHT = 3  # times what precision explains. One update of SmolLM2-135M in float32 comes to 1.6
_SECOND_STEP = 2  # the first whose weights have been updated
_LOST_SHARE = 0.3  # of the gap: the rounding of the weights is its cause if it explains this much


def declared(info: RunInfo, k3: float, excess: str) -> Finding | None:
    """Blames the run's own settings, where a gap is of a size that they give."""
    if not info.unmatched_quantization or k3 > QUANTIZED_K3:
        return None
    evidence = f"{excess} The engine runs in {info.unmatched_quantization!r}, which gives a gap of this size."
    return Finding(NAME, "engine", 1, evidence, FIX, setting=info.unmatched_quantization)


def from_history(history: RunHistory) -> Finding | None:
    """A checkpoint that was saved in 16 bits loses nothing to rounding until it has been updated."""
    if not history.rise or history.rise.step > _SECOND_STEP or not history.is_verified:
        return None
    evidence = (
        "The gap opens with the first update, and the guard verified the engine's weights. That is expected when the "
        "trainer computes in float32: small updates are lost in the engine's rounding."
    )
    return Finding(NAME, "unknown", 1, evidence, FIX_ROUNDING)


def lost_updates(engine: Fit, trainer: Fit) -> Finding | None:
    """One side holds the weights in bfloat16, and the other in more bits."""
    scorer = engine.scorer
    gap = scorer.table.gap.mean()
    left = np.abs(scorer.table.d - (scorer.scores(trainer.base) - scorer.scores(engine.base))).mean()
    if left >= (1 - _LOST_SHARE) * gap:
        return None
    side: Side = "engine" if len(engine.base) > len(trainer.base) else "trainer"
    evidence = (
        f"The {side} holds the weights rounded to bfloat16 and the other side does not, so small updates reach only "
        f"one of them. With that rounding, mean |d| falls from {gap:.2g} to {left:.2g}."
    )
    return Finding(NAME, side, 1 - left / gap, evidence, FIX_ROUNDING, "rescoring", setting="bfloat16")


@dataclass(frozen=True)
class Weights(Quantized):
    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"it runs on {self.scheme.format.description} ({self.format})", FIX, self.format)


@dataclass(frozen=True)
class Cache(Change):
    dtype: torch.dtype
    rounds = True

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.edit_cache = lambda _, keys, values: (unscaled(self.dtype, keys), unscaled(self.dtype, values))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"the KV cache is rounded to {self.dtype}", FIX, "kv_cache_dtype")


def trials(fit: Fit) -> Iterator[Change]:
    yield from map(Cache, (torch.float8_e4m3fn, torch.float8_e5m2))
    if fit.scorer.info.matched_quantization in FORMATS:
        return
    names = [*FORMATS, *FOREIGN_FORMATS]
    for family in QUANTIZATIONS:
        yield Weights(family)
        # Other scales give errors of a like size, so they are worth a pass only if that size is about right.
        if 1 / _ALIKE**2 < _relative_size(fit, Weights(family)) < _ALIKE**2:
            for dtype in (torch.bfloat16, torch.float32):
                yield from (Weights(name, dtype) for name in names if name.startswith(family))
            if fit.scorer.reference.adapter:
                yield from (Weights(name, spares_adapter=True) for name in names if name.startswith(family))


def _relative_size(fit: Fit, change: Change) -> float:
    if fit.preview(change) == np.inf:
        return np.inf
    return float(np.abs(fit.effect(change)).mean() / max(np.abs(fit.worst_residual).mean(), TINY))


def from_residual(residual: Residual) -> Finding | None:
    """The engine's own quantiser may be none of ours. Its error still has to be of the size that so many bits give."""
    fit = residual.fit
    scheme = fit.scorer.info.unmatched_quantization
    if residual.side != "engine" or not scheme:
        return None
    like: Change
    if scheme.endswith("KV cache"):
        like = Cache(torch.float8_e5m2)
    else:
        like = Weights("fp8_tensor" if "8" in scheme else "int4")
    if not 1 / _ALIKE < _relative_size(fit, like) < np.inf:
        return None
    return declared(
        fit.scorer.info, residual.whole.k3.mean(), "The trainer matches the model, and the engine does not."
    )


def in_prefill(compared: Comparisons) -> Finding | None:
    if not compared.prefill_gap:
        return None
    return declared(compared.table.info, compared.table.k3.mean(), compared.prefill_evidence)


def may_lose_updates(compared: Comparisons) -> bool:
    """Lost updates all pull one way, so they add up to a large gap though no module is far off."""
    engine, trainer = compared.experiments.case.dtypes
    location = compared.experiments.location
    return engine.itemsize < trainer.itemsize and location is not None and max(location.layers.values()) < _SLIGHT


CAUSE = Cause(
    NAME,
    is_bug=False,
    trials=trials,
    order=8,
    from_history=from_history,
    from_residual=from_residual,
    from_live={"prefill": in_prefill},
)
