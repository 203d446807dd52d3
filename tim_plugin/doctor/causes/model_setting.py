"""One side leaves out a setting of the model's config, changes it, or turns on one that the config lacks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.live.settings import compare_settings
from tim_plugin.doctor.live.sides import RESTORED, ROUTER_BIAS
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.edits import (
    attention_modules,
    edited_attention,
)
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer, max_positions
from tim_plugin.hf.settings import Settings, additions, assigned, in_words, omissions
from tim_plugin.log import progress

NAME = "model_setting"
_ROPE = "rope_parameters"
_WINDOW = "sliding_window"
_YARN_FACTORS = (2.0, 4.0, 8.0)
_LLAMA3_FACTOR = 8.0
_WINDOWS = 4  # the largest powers of two within a row are tried
_SCALE_FACTORS = (0.02, 30.0)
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


@dataclass(frozen=True)
class Setting(Change):
    key: str
    value: object

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        if run.model is scorer.model:
            run.contexts.append(scorer.variants.applied({self.key: self.value}))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(in_words(self.key, self.value, scorer.declared[self.key]), fix_for(side, self.key), self.key)


@dataclass(frozen=True)
class RopeScaling(Change):
    """One that the config does not have."""

    kind: str
    factor: float
    original_length: int

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        values: Settings = {
            "rope_type": self.kind,
            "factor": self.factor,
            "original_max_position_embeddings": self.original_length,
        }
        if self.kind == "llama3":
            values |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        run.contexts.append(scorer.variants.applied({f"{_ROPE}.{key}": value for key, value in values.items()}))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"RoPE has {self.kind} scaling by {self.factor:g}, where the config has none"
        return Description(when, fix_for(side, _ROPE), f"{_ROPE}.rope_type")


@dataclass(frozen=True)
class Window(Change):
    """Each token attends to the last `size`, itself included. That works in models that have no key for it too."""

    size: int

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.contexts.append(edited_attention(run.model, self._within))

    def _within(self, allowed: Tensor) -> Tensor:
        return allowed & torch.ones_like(allowed[0, 0]).triu(1 - self.size)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"attention has a sliding window of {self.size}, where the config has {scorer.declared.get(_WINDOW)}"
        return Description(when, fix_for(side, _WINDOW), _WINDOW)


@dataclass(frozen=True)
class AttentionScale(Change):
    """The scores before attention's softmax are multiplied by `factor`."""

    factor: float

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        for module in attention_modules(run.model):
            run.contexts.append(assigned(module, "scaling", module.scaling * self.factor))  # type: ignore[operator]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"attention's scores are scaled by {self.factor:.3g} times the model's factor"
        return Description(when, fix_for(side, "the softmax scale"), "softmax_scale")


def trials(fit: Fit) -> Iterator[Change]:
    declared = fit.scorer.declared
    for key, value in progress([*omissions(declared), *additions(declared)], "Trying settings", "setting"):
        yield Setting(key, value)
    if declared.get(f"{_ROPE}.rope_type") == "default":
        length = max_positions(fit.scorer.model)
        yield from (RopeScaling("yarn", factor, length) for factor in _YARN_FACTORS)
        yield RopeScaling("llama3", _LLAMA3_FACTOR, length)
    yield from _windows(fit)
    yield from _attention_scales(fit)


def _windows(fit: Fit) -> Iterator[Change]:
    """The first token that is off is the first to have lost the start of its row."""
    longest = len(fit.scorer.token_ids[fit.worst_row])
    powers = [1 << power for power in range(2, longest.bit_length())][-_WINDOWS:]
    starts = [*powers, *(onset - 1 for onset in sorted(fit.onsets)[:1])]
    return map(Window, fit.climb(Window, starts, (2, longest)))


def _attention_scales(fit: Fit) -> Iterator[Change]:
    scales: list[Any] = [getattr(module, "scaling", None) for module in attention_modules(fit.scorer.model)]
    if not scales or not all(isinstance(scale, float) for scale in scales):
        return
    heads = fit.scorer.model.config.get_text_config().num_attention_heads
    # None, twice, by the hidden size in place of a head's, and near the model's own.
    guesses = [AttentionScale(factor) for factor in (1 / scales[0], scales[0], heads**-0.5, 0.8, 1.25)]
    yield from guesses
    best = min(guesses, key=fit.preview)
    if fit.preview(best) < 1:
        yield from fit.tune(AttentionScale, best.factor, _SCALE_FACTORS)


def in_prefill(compared: Comparisons) -> Finding | None:
    found = compare_settings(compared)
    if not found or found.key == ROUTER_BIAS:
        return None
    if found.key == RESTORED:
        fix = "Find the code that changes these after the model is built. FSDP's buffer_dtype rounds buffers."
        return found.as_finding(NAME, fix)
    return found.as_finding(NAME, fix_for(found.side, found.key))


CAUSE = Cause(NAME, trials=trials, order=6, from_live={"prefill": in_prefill})
