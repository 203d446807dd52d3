"""One side scales a LoRA adapter otherwise than its config says."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.edits import edited_weights, weights_of
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer

NAME = "adapter_setting"
_FIX = (
    "Have that side read use_rslora, lora_alpha and r from adapter_config.json and apply the adapter once, or merge "
    "it before the sync: actor_rollout_ref.model.lora.merge=true."
)
_FACTORS = (0.02, 40.0)
_SAME = 0.03


@dataclass(frozen=True)
class AdapterScale(Change):
    """The adapter's update is multiplied by `factor`."""

    factor: float
    stage = Stage.WEIGHTS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        assert scorer.reference.adapter
        base = weights_of(scorer.reference.adapter.base)

        def edit(name: str, weight: Tensor) -> Tensor | None:
            plain = base[name].data.to(weight)
            return None if plain.equal(weight) else plain.lerp(weight, self.factor)

        run.contexts.append(edited_weights(run.model, edit))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"the adapter's update is scaled by {self.factor:.3g}"
        for factor, (key, reason) in reversed(_misreadings(scorer).items()):
            if abs(self.factor / factor - 1) < _SAME:
                return Description(f"{when}, as when {reason}", _FIX, key)
        return Description(when, _FIX, "lora_alpha")


def _misreadings(scorer: Scorer) -> dict[float, tuple[str, str]]:
    """Returns the factors that a misread config gives, each with its key and its reason. The likeliest is last."""
    assert scorer.reference.adapter
    config = scorer.reference.adapter.config
    rank = config.get("r") or 1
    alpha = config.get("lora_alpha") or rank
    is_stabilised = bool(config.get("use_rslora"))
    scale = alpha / (math.sqrt(rank) if is_stabilised else rank)
    return {
        2.0: ("merge", "it is applied twice"),
        scale: ("lora_alpha", "its scale is applied twice"),
        1 / scale: ("lora_alpha", "its scale is left out"),
        rank ** (-0.5 if is_stabilised else 0.5): ("use_rslora", f"use_rslora is {not is_stabilised}"),
    }


def trials(fit: Fit) -> Iterator[Change]:
    if not fit.scorer.reference.adapter:
        return
    guesses = [AdapterScale(factor) for factor in _misreadings(fit.scorer)]
    yield from guesses
    yield from fit.tune(AdapterScale, min([*guesses, AdapterScale(1)], key=fit.preview).factor, _FACTORS)


CAUSE = Cause(NAME, trials=trials, cost=Cost.FEW_PASSES, order=-1)
