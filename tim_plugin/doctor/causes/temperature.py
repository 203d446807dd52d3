"""The two sides divide the logits by different temperatures."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, Pattern
from tim_plugin.doctor.rescore.changes import Change, Description, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.table import TINY, Table

NAME = "temperature"
_FIX = {
    "engine": "Have the engine sample at the configured temperature and report log-probs after it. In vLLM: "
    "actor_rollout_ref.rollout.logprobs_mode=processed_logprobs. In SGLang: unset SGLANG_RETURN_ORIGINAL_LOGPROB. "
    "Check that the agent loop and the model's generation_config.json set no other temperature.",
    "trainer": "Divide the trainer's logits by actor_rollout_ref.rollout.temperature, once, before the softmax.",
}

# Too little to read: spread of the log-probs, spread of d, and one |d|.
_FLAT = 1e-6
_ROUNDING = 0.02
_MOVED = 1e-3


# Few tokens must lie on a line whose slope is the configured temperature.
_FEW_TOKENS = 32
_LINE = 0.99
_OFF = 0.1


# A temperature moves all likeliest tokens one way, which little else does.
_FAVOURITES = 20
_AGREE = 0.95
_WEAK = 0.35


# Without those, the correlation alone decides, between spreads that a temperature could give.
_STRONG = 0.7
_RATIO = 4

_FACTORS = (0.25, 5.0)  # a little beyond the temperatures in use
_SAME_FACTOR = 0.03
_COUNTED = 1 << 16


def pattern(table: Table) -> Finding | None:
    """The colder side gives more to the likeliest token and less to rare ones, so d follows the log-prob."""
    # Quantised weights make a policy sharper or flatter by themselves.
    if table.info.unmatched_quantization and table.info.effective_temperature == 1 and not table.is_large:
        return None
    mean = (table.rollout + table.trainer) / 2
    if len(table) < 2 or mean.std() < _FLAT or table.d.std() < _ROUNDING:
        return None
    correlation = np.corrcoef(mean, table.d)[0, 1]
    ratio = table.trainer.std() / max(table.rollout.std(), TINY)
    configured = table.info.effective_temperature
    side: Side = "unknown"
    if configured != 1:
        # The trainer is the colder side if the engine leaves out a temperature below 1, or the trainer one above 1.
        side = "engine" if (correlation > 0) == (configured < 1) else "trainer"
    favourites = table.d[(np.maximum(table.rollout, table.trainer) > np.log(0.5)) & (table.gap > _MOVED)]
    # Rows that repeat one another, as a group's first tokens do, are no further evidence.
    distinct = len(np.unique(table.rollout[:_COUNTED] + 1j * table.trainer[:_COUNTED]))
    if distinct < _FEW_TOKENS:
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
    return Finding(NAME, side, 2 * table.share(expected * table.d > 0) - 1, evidence, fix)


@dataclass(frozen=True)
class Scale(Change):
    """The configured temperature over the one that was used."""

    factor: float
    stage = Stage.TEMPERATURE

    def process(self, scorer: Scorer, logits: Tensor) -> Tensor:
        return logits * self.factor

    def describe(self, scorer: Scorer, side: Side) -> Description:
        used = scorer.temperature / self.factor
        return Description(
            f"the temperature is {used:.2f}, not {scorer.temperature:g}", _FIX[side], f"temperature={used:.2f}"
        )


def trials(fit: Fit) -> Iterator[Change]:
    if fit.scorer.temperature != 1:
        yield Scale(fit.scorer.temperature)
        yield Scale(1 / fit.scorer.temperature)
    declared = abs(np.log(abs(fit.scorer.head.scale)))
    for change in fit.tune(Scale, 1.0, _FACTORS):
        # The model's own logit scale, left out or applied twice, is the same thing under its right name.
        if not declared or abs(abs(np.log(change.factor)) - declared) > _SAME_FACTOR:
            yield change


CAUSE = Cause(
    NAME,
    patterns=(Pattern(pattern, rank=110, in_small_gaps=True, holds_over_steps=False),),
    trials=trials,
    cost=Cost.LOGITS,
    order=3,
)
