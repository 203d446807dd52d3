"""One side does not apply a setting of the model's config. Each that the config has is tried."""

from collections.abc import Iterator
from dataclasses import dataclass

from tim_plugin.data.findings import Side
from tim_plugin.doctor.rescore.lab import Change, Lab, Pass
from tim_plugin.doctor.rescore.search import Fit
from tim_plugin.hf.settings import NO_WINDOW, omissions
from tim_plugin.log import progress

CAUSE = "model_setting"
_PLACES = {
    "engine": "its overrides (vLLM's hf_overrides, SGLang's json_model_override_args), and whether this release of "
    "its model class and attention backend read that key",
    "trainer": "actor_rollout_ref.model.override_config and Megatron's override_transformer_config, and whether its "
    "attention implementation and fused kernels (actor_rollout_ref.model.use_fused_kernels) apply that key",
}


def fix_for(side: Side, key: str) -> str:
    if side == "unknown":
        return f"Give both sides the same {key}."
    return f"Have the {side} apply {key} as the model's config.json gives it. Check {_PLACES[side]}."


def in_words(key: str, value: object, declared: object) -> str:
    if value is None or value == NO_WINDOW:
        return f"{key}={declared} is left out"
    return f"{key} is {value:g}, not {declared}" if isinstance(value, float) else f"{key} is {value}, not {declared}"


@dataclass(frozen=True)
class Setting(Change):
    key: str
    value: object

    def prepare(self, lab: Lab, run: Pass) -> None:
        if run.model is lab.model:
            run.contexts.append(lab.variants.applied({self.key: self.value}))

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        return in_words(self.key, self.value, lab.declared[self.key]), fix_for(side, self.key)


def trials(fit: Fit) -> Iterator[Change]:
    for key, value in progress(omissions(fit.lab.declared), "Trying settings", "setting"):
        try:
            fit.adding(None, change := Setting(key, value)).scores()
        except Exception:  # this model cannot run with that value, so no side does
            continue
        yield change
