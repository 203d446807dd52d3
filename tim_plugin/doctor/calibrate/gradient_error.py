"""Ranks corrections by how close their gradient comes to the one that a rollout without mismatch would give."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from tabulate import tabulate
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.data.batch import clamp, clean
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.offline import score
from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model
from tim_plugin.step.apply import correct_batch

_pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
_SCORING_BATCH, _NOISE_DRAWS = 8, 4
# With a smaller effective share of the sequences, importance weights do not make a usable reference.
_LOW_ESS = 0.2


@dataclass(frozen=True)
class Ranked:
    """`error` is |g - g0| / |g0| for a candidate's gradient g, and `cosine` that of their angle."""

    name: str
    error: float
    cosine: float
    dropped_token_ratio: float


@dataclass(frozen=True)
class Ranking:
    """Best first. `noise_floor` is the standard error of g0 over |g0|, and `ess` the effective share of its sample."""

    rows: list[Ranked]
    noise_floor: float
    ess: float
    sequences: int


class _Sample:
    """A policy gradient is linear in each token's log-prob, so a method comes down to a coefficient for each."""

    def __init__(
        self, model: Model, trajectories: Sequence[Trajectory], advantages: Sequence[float], temperature: float
    ):
        if len(trajectories) < 2 or len(advantages) != len(trajectories):
            raise TimError(
                f"got {len(advantages)} advantages for {len(trajectories)} trajectories; expected one for each of "
                "at least 2"
            )
        if not all(value is not None and math.isfinite(value) for value in advantages) or not any(advantages):
            raise TimError("the advantages are missing, not finite or all 0, so there is no gradient to compare")
        self._model, self._trajectories, self._temperature = model, trajectories, temperature
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self._parameters:
            raise TimError("the model has no parameter that requires a gradient")
        self.advantages = torch.tensor(advantages, dtype=torch.float32)[:, None]
        self.mask = _pad([torch.tensor(each.mask) for each in trajectories])
        self.rollout = _pad([torch.tensor(each.rollout_log_probs, dtype=torch.float32) for each in trajectories])
        with torch.no_grad():
            self.trainer = _pad([row.cpu() for first in self._starts() for row in self._score(first)])
        self.tokens = max(1, int(self.mask.sum()))

    def _starts(self) -> range:
        return range(0, len(self._trajectories), _SCORING_BATCH)

    def _score(self, first: int) -> list[Tensor]:
        return score(self._model, self._trajectories[first : first + _SCORING_BATCH], self._temperature)

    @torch.enable_grad()
    def gradient(self, weights: Tensor) -> list[Tensor]:
        """Of the token mean of weight · advantage · log-prob. The model's own gradients are left alone."""
        coefficients = weights * self.advantages * self.mask / self.tokens
        total = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in self._parameters]
        for first in self._starts():
            rows = zip(self._score(first), coefficients[first:], strict=False)
            objective = torch.stack([(row * factors[: len(row)].to(row)).sum() for row, factors in rows]).sum()
            parts = torch.autograd.grad(objective, self._parameters, allow_unused=True)
            for held, part in zip(total, parts, strict=True):
                held += 0 if part is None else part
        return total

    def weights_of(self, config: TimConfig, clip: float) -> tuple[Tensor, float]:
        """PPO's, in the first update: θ is still the trainer's old policy, so only bypass has a ratio to clip."""
        result = correct_batch(config, self.rollout, self.trainer, self.mask, self.advantages, self.trainer)
        ratio = clamp(torch.where(result.keep, self.trainer - result.old_log_probs, 0)).exp()
        clipped = torch.where(self.advantages > 0, ratio > 1 + clip, ratio < 1 - clip)
        return result.weights * ratio * ~clipped * result.loss_scale(), result.metrics["tim/dropped_token_ratio"]

    def true_weights(self) -> Tensor:
        """The whole sequence's unclipped ratio, self-normalised, turns the rollout's samples into the trainer's."""
        usable = (self.mask > 0) & (clean(self.rollout)[0] == self.rollout) & self.trainer.isfinite()
        log_ratio = torch.where(usable, self.trainer - self.rollout, 0).double().sum(1, keepdim=True)
        return (log_ratio.softmax(0) * len(log_ratio)).float() * usable


def rank_corrections(
    model: Model,
    trajectories: Sequence[Trajectory],
    advantages: Sequence[float],
    candidates: Mapping[str, TimConfig],
    temperature: float = 1.0,
    *,
    reference: tuple[Sequence[Trajectory], Sequence[float]] | None = None,
    clip_ratio: float = 0.2,
) -> Ranking:
    """`model` holds the weights that sampled `trajectories`, each of which has one advantage.

    The zero-mismatch gradient g0 comes from `reference`, exact rollouts of the same prompts with their advantages.
    Where there is no reward to give new rollouts, it comes from `trajectories` under whole-sequence importance weights.
    """
    sample = _Sample(model, trajectories, advantages, temperature)
    source = _Sample(model, *reference, temperature) if reference else sample
    weights = source.true_weights()
    target = source.gradient(weights)
    size = _dot(target, target)
    if not 0 < size < math.inf:
        raise TimError(f"the zero-mismatch gradient has a squared norm of {size}, so nothing can be compared with it")

    # Two halves of a sample differ by twice the standard error of the whole.
    generator, count, variance = torch.Generator().manual_seed(0), len(weights), 0.0
    for _ in range(_NOISE_DRAWS):
        signs = torch.randperm(count, generator=generator)[:, None] % 2 * 2.0 - 1
        noise = source.gradient(weights * (signs - signs.mean()))
        variance += _dot(noise, noise) / _NOISE_DRAWS

    rows = []
    for name, config in candidates.items():
        factors, dropped = sample.weights_of(config, clip_ratio)
        found = sample.gradient(factors)
        cosine = _dot(found, target) / (math.sqrt(_dot(found, found) * size) or 1)
        torch._foreach_sub_(found, target)
        rows.append(Ranked(name, math.sqrt(_dot(found, found) / size), cosine, dropped))
    per_sequence = weights.amax(1)
    ess = float(per_sequence.mean() ** 2 / per_sequence.square().mean())
    return Ranking(sorted(rows, key=lambda row: row.error), math.sqrt(variance / size), ess, count)


def format_ranking(ranking: Ranking) -> str:
    table = [["candidate", "gradient error", "over noise", "cosine", "dropped"]]
    for row in ranking.rows:
        over = f"{row.error / ranking.noise_floor:.2f}x" if ranking.noise_floor else "-"
        table.append([row.name, f"{row.error:.2%}", over, f"{row.cosine:.4f}", f"{row.dropped_token_ratio:.1%}"])
    lines = [
        tabulate(table, tablefmt="plain", stralign="right", colalign=["left"], disable_numparse=True),
        "",
        "The error is the distance from the zero-mismatch gradient, as a share of its length. That gradient's own "
        f"sampling noise, over {ranking.sequences} sequences, is {ranking.noise_floor:.2%}.",
    ]
    if ranking.ess < _LOW_ESS:
        lines.append(
            f"The mismatch leaves only {ranking.ess:.0%} of those sequences effective, so this order is not reliable. "
            "Reduce the mismatch first, or use shorter sequences."
        )
    return "\n".join(lines)


def _dot(left: list[Tensor], right: list[Tensor]) -> float:
    return sum(float((a * b).sum()) for a, b in zip(left, right, strict=True))
