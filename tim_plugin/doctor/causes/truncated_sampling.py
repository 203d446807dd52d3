"""One side renormalises over the tokens that top-p, top-k or min-p kept, and the other does not."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, Pattern
from tim_plugin.doctor.rescore.changes import Change, Description, Setup, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table

NAME = "truncated_sampling"
_TOP_P = (0.999, 0.995, *(percent / 100 for percent in range(99, 79, -1)), 0.75, 0.7, 0.6, 0.5)
_TOP_K = (*range(2, 17), 20, 25, 30, 32, 40, 50, 64, 100, 128, 200, 256, 500, 1000)
_MIN_P = (0.01, 0.02, 0.05, 0.1, 0.2)
_FIX = {
    "engine": "Set ++tim.sampling_replay=true, or sample from the whole distribution: "
    "actor_rollout_ref.rollout.top_p=1 actor_rollout_ref.rollout.top_k=-1. If the run asks for no truncation, the "
    "engine takes it from elsewhere, such as the model's generation_config.json.",
    "trainer": "The trainer truncates its distribution and the engine reports the whole one. Remove the trainer's "
    "truncation, or set ++tim.sampling_replay=true, which treats both sides alike.",
}
# The least tokens, lowest mean d and largest share of the gap above 0. A run that asks for truncation needs less proof.
_IF_CONFIGURED = (2, -5, 0.15)
_IF_UNASKED = (32, -1.5, 0.03)

# Mean d is below 0 by more than rounding or chance gives.
_ROUNDING = 0.01
_STANDARD_ERRORS = 6


# Rounding may put a sampled token this far below the cut, and a few further.
_SLACK = 0.5
_CUT_SHARE = 0.1

_MIN_P_KEEPS = 1024  # tokens at most, which bounds the work


def pattern(table: Table) -> Finding | None:
    """d is the log of the kept mass, so it is never above 0. Two different policies would cross."""
    d = table.d
    info = table.info
    tokens, lowest, stray = _IF_CONFIGURED if info.truncates else _IF_UNASKED
    if len(d) < tokens or not lowest <= d.mean() <= -_ROUNDING:
        return None
    above = d.clip(min=0).sum() / table.gap.sum()
    # Honest ratios average 1, however far apart the two policies are.
    ratios = np.exp(d)
    if above > stray or 1 - ratios.mean() < _STANDARD_ERRORS * ratios.std() / np.sqrt(len(d)):
        return None
    if info.truncates:
        settings = f"top_p={info.top_p:g}, top_k={info.top_k}"
    else:
        settings = "no truncation, by the capture"
    evidence = (
        f"The engine's probability is the higher one nearly everywhere, as if renormalised over {ratios.mean():.0%} "
        f"of the mass. The run has {settings}."
    )
    return Finding(NAME, "engine", 1 - 2 * above, evidence, _FIX["engine"])


@dataclass(frozen=True)
class Truncate(Change):
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stage = Stage.SCORES

    def edge(self, cumulative: Tensor) -> tuple[Array, Array]:
        """Returns the logs of each token's kept mass, and of the least probability that is kept."""
        last = torch.full((len(cumulative), 1), min(self.top_k or cumulative.shape[1], cumulative.shape[1]) - 1)
        if self.top_p < 1:
            last = torch.searchsorted(cumulative, cumulative.gather(1, last) * self.top_p)
        if self.min_p:
            last = (cumulative[:, :_MIN_P_KEEPS].diff() >= self.min_p * cumulative[:, :1]).sum(1, keepdim=True)
        mass = cumulative.gather(1, last)
        least = mass - cumulative.gather(1, (last - 1).clamp(min=0)) * (last > 0)
        return mass[:, 0].log().numpy(), least[:, 0].log().numpy()

    def adjust(self, scorer: Scorer, scores: Array, earlier: Setup) -> Array:
        return np.minimum(scores - self.edge(scorer.cumulative(earlier))[0], 0)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        used = [f"{name}={value:g}" for name, value in vars(self).items() if value != getattr(Truncate, name)]
        setting = ", ".join(used)
        return Description(f"probabilities are renormalised over the tokens kept by {setting}", _FIX[side], setting)


@dataclass(frozen=True)
class WholeVocabulary(Change):
    stage = Stage.TEMPERATURE
    drops_sets = True

    def describe(self, scorer: Scorer, side: Side) -> Description:
        fix = f"Sampling replay is on, but the {side} does not normalise over the kept tokens. Check that it gets them."
        return Description("probabilities are over the whole vocabulary, not the recorded sets", fix, "sampling_replay")


def trials(fit: Fit) -> Iterator[Change]:
    if fit.scorer.kept_sizes.any():
        yield WholeVocabulary()
        return
    info = fit.scorer.info
    if info.truncates:
        yield Truncate(info.top_p, info.top_k)
    guesses = [Truncate(top_p=top_p) for top_p in _TOP_P] + [Truncate(top_k=top_k) for top_k in _TOP_K]
    guesses += [Truncate(min_p=min_p) for min_p in _MIN_P]
    guesses += [Truncate(top_p, top_k) for top_p in (0.95, 0.9, 0.8) for top_k in (20, 40, 50)]
    setup = tuple(change for change in fit.setups[0] if change.stage < Stage.SOFTMAX)
    cumulative = fit.scorer.cumulative(setup)
    scores = fit.scorer.scores(setup)
    # A sampler draws no token that it has cut.
    yield from (guess for guess in guesses if (scores < guess.edge(cumulative)[1] - _SLACK).mean() < _CUT_SHARE)


CAUSE = Cause(
    NAME,
    patterns=(Pattern(pattern, rank=100, in_small_gaps=True, holds_over_steps=False),),
    trials=trials,
    cost=Cost.LOGITS,
    order=4,
)
