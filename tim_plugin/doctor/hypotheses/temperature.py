"""The two sides divide the logits by different temperatures."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.rescore.lab import TEMPERATURE, Change, Lab
from tim_plugin.doctor.rescore.search import Fit
from tim_plugin.doctor.table import TINY, Table

CAUSE = "temperature"
_FIX = {
    "engine": "Have the engine sample at the configured temperature and report log-probs after it. In vLLM: "
    "actor_rollout_ref.rollout.logprobs_mode=processed_logprobs. In SGLang: unset SGLANG_RETURN_ORIGINAL_LOGPROB. "
    "Check that the agent loop and the model's generation_config.json set no other temperature.",
    "trainer": "Divide the trainer's logits by actor_rollout_ref.rollout.temperature, once, before the softmax.",
}
_FLAT, _ROUNDING, _MOVED = 1e-6, 0.02, 1e-3  # too little to read: spread of the log-probs, spread of d, and one |d|
_FEW_TOKENS, _LINE, _OFF = 32, 0.99, 0.1  # few tokens must lie on a line whose slope is the configured temperature
_FAVOURITES, _AGREE, _WEAK = 20, 0.95, 0.35  # a temperature moves all likeliest tokens one way, which little else does
_STRONG, _RATIO = 0.7, 4  # without those, the correlation alone decides, between spreads that a temperature could give
_FACTORS = (0.25, 5.0)  # a little beyond the temperatures in use
_SAME_FACTOR = 0.03


def from_shape(table: Table) -> Finding | None:
    """The colder side gives more to the likeliest token and less to rare ones, so d follows the log-prob."""
    mean = (table.rollout + table.trainer) / 2
    if len(table) < 2 or mean.std() < _FLAT or table.d.std() < _ROUNDING:
        return None
    correlation = np.corrcoef(mean, table.d)[0, 1]
    ratio = table.trainer.std() / max(table.rollout.std(), TINY)
    configured = table.rows[0].divisor
    side: Side = "unknown"
    if configured != 1:
        # The trainer is the colder side if the engine leaves out a temperature below 1, or the trainer one above 1.
        side = "engine" if (correlation > 0) == (configured < 1) else "trainer"
    favourites = table.d[(np.maximum(table.rollout, table.trainer) > np.log(0.5)) & (table.gap > _MOVED)]
    if len(table) < _FEW_TOKENS:
        fits = configured != 1 and abs(correlation) > _LINE and abs(abs(np.log(ratio) / np.log(configured)) - 1) < _OFF
    elif len(favourites) >= _FAVOURITES:
        fits = (np.sign(favourites) == np.sign(correlation)).mean() > _AGREE and abs(correlation) > _WEAK
    else:
        fits = abs(correlation) > _STRONG and 1 / _RATIO < ratio < _RATIO
    if not fits:
        return None
    evidence = (
        f"The gap follows the token's probability (correlation {correlation:+.2f}): the "
        f"{'trainer' if correlation > 0 else 'engine'} gives more to likely tokens and less to rare ones, as a lower "
        f"temperature does. The configured one is {configured:g}."
    )
    expected = np.polyval(np.polyfit(mean, table.d, 1), mean)
    fix = _FIX.get(side) or " ".join(_FIX.values())
    return Finding(CAUSE, side, 2 * table.share(expected * table.d > 0) - 1, evidence, fix)


@dataclass(frozen=True)
class Scale(Change):
    """The configured temperature over the one that was used."""

    factor: float
    stage = TEMPERATURE

    def process(self, lab: Lab, logits: Tensor) -> Tensor:
        return logits * self.factor

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        return f"the temperature is {lab.temperature / self.factor:.2f}, not {lab.temperature:g}", _FIX[side]


def trials(fit: Fit) -> Iterator[Change]:
    if fit.lab.temperature != 1:
        yield Scale(fit.lab.temperature)
    declared = abs(np.log(abs(fit.lab.head.scale)))
    for change in fit.tune(Scale, 1.0, _FACTORS):
        # The model's own logit scale, left out or applied twice, is the same thing under its right name.
        if not declared or abs(abs(np.log(change.factor)) - declared) > _SAME_FACTOR:
            yield change
