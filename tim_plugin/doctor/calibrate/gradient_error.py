"""Ranks corrections by how close their gradient comes to the one that a rollout without mismatch would give."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.data.batch import clamp, clean
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.offline import score
from tim_plugin.errors import TimError
from tim_plugin.hf.precision import fast_float32_matmul
from tim_plugin.hf.types import Model
from tim_plugin.step.apply import correct_batch

_pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
# A pass holds the activations and logits of so many tokens, padding included, or else of one row.
_PASS_TOKENS = 1024
# The noise is estimated from so many random groups of the rows.
_NOISE_GROUPS = 8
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
    """The best correction comes first.

    `noise_floor` is the standard error of g0 over |g0|, and `ess` the effective share of its sample.
    """

    rows: list[Ranked]
    noise_floor: float
    ess: float
    sequences: int


class _Known(NamedTuple):
    """Weights of the tokens, and the gradient under them."""

    weights: Tensor
    gradient: list[Tensor]


class _Sample:
    """A policy gradient is linear in each token's log-prob, so a method comes down to a coefficient for each."""

    def __init__(
        self,
        model: Model,
        trajectories: Sequence[Trajectory],
        advantages: Sequence[float],
        temperature: float,
        gradient_dtype: torch.dtype | None = None,
    ):
        if len(trajectories) < 2 or len(advantages) != len(trajectories):
            raise TimError(
                f"got {len(advantages)} advantages for {len(trajectories)} trajectories; expected one for each of "
                "at least 2"
            )
        if not all(value is not None and math.isfinite(value) for value in advantages) or not any(advantages):
            raise TimError("the advantages are missing, not finite or all 0, so there is no gradient to compare")
        self._model = model
        self._trajectories = trajectories
        self._temperature = temperature
        self._gradient_dtype = gradient_dtype
        self._pass_rows = max(_PASS_TOKENS // max(map(len, trajectories)), 1)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self._parameters:
            raise TimError("the model has no parameter that requires a gradient")
        self.advantages = torch.tensor(advantages, dtype=torch.float32)[:, None]
        self.mask = _pad([torch.tensor(trajectory.mask) for trajectory in trajectories])
        self.rollout = _pad(
            [torch.tensor(trajectory.rollout_log_probs, dtype=torch.float32) for trajectory in trajectories]
        )
        with torch.no_grad(), fast_float32_matmul(model):
            batches = torch.arange(len(trajectories)).split(self._pass_rows)
            self.trainer = _pad([scores.cpu() for rows in batches for scores in self._score(rows)])
        self.tokens = max(1, int(self.mask.sum()))

    def _score(self, rows: Tensor) -> list[Tensor]:
        return score(self._model, [self._trajectories[row] for row in rows.tolist()], self._temperature)

    def _moved_rows(self, weights: Tensor) -> Tensor:
        """Returns the rows that add to the gradient."""
        return (weights * self.advantages * self.mask).ne(0).any(1).nonzero()[:, 0]

    def _zero_gradient(self) -> list[Tensor]:
        return [torch.zeros_like(parameter, dtype=torch.float32) for parameter in self._parameters]

    def gradient(self, weights: Tensor) -> list[Tensor]:
        """Returns the gradient of the token mean of weight · advantage · log-prob.

        The model's own gradients are left alone.
        """
        total = self._zero_gradient()
        self._add_gradient(total, weights)
        return total

    def gradient_and_variance(self, weights: Tensor) -> tuple[list[Tensor], float]:
        """Returns the gradient, and the sum of its elements' sampling variances, from one pass over the rows.

        With s the variance of one row's term, the means of a group of m rows and of the n before it differ by a
        variance of s · (1 / m + 1 / n).
        """
        count = len(weights)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        total = self._zero_gradient()
        seen = 0
        estimates = []
        for rows in order.tensor_split(min(count, _NOISE_GROUPS)):
            part = self.gradient(torch.zeros_like(weights).index_copy_(0, rows, weights[rows]))
            if seen:
                estimates.append(_distance(part, total, len(rows) / seen) / (len(rows) + len(rows) ** 2 / seen))
            torch._foreach_add_(total, part)
            seen += len(rows)
        return total, count * fmean(estimates)

    def gradients(
        self, candidates: Mapping[str, Tensor], known: _Known | None = None
    ) -> Iterator[tuple[str, list[Tensor]]]:
        """Yields each candidate's, in place of the one before. Only the rows in which the two differ are run.

        The nearest candidate comes next. Starting from a `known` gradient makes rounding a share of the way from it.
        """
        origin = known.weights if known else torch.zeros_like(self.trainer)
        total = self._zero_gradient()

        def restart() -> Tensor:
            torch._foreach_zero_(total)
            if known:
                torch._foreach_add_(total, known.gradient)
            return origin

        previous = restart()
        left = dict(candidates)
        while left:
            distances = {name: len(self._moved_rows(weights - previous)) for name, weights in left.items()}
            name = min(distances, key=distances.__getitem__)
            weights = left.pop(name)
            if distances[name] > len(self._moved_rows(weights - origin)):
                previous = restart()
            self._add_gradient(total, weights - previous)
            previous = weights
            yield name, total

    @torch.enable_grad()
    def _add_gradient(self, total: list[Tensor], weights: Tensor) -> None:
        coefficients = weights * self.advantages * self.mask / self.tokens
        moved = self._moved_rows(weights)
        dtype = self._gradient_dtype
        for start in range(0, len(moved), self._pass_rows):
            rows = moved[start : start + self._pass_rows]
            with torch.autocast(self._model.device.type, dtype) if dtype else nullcontext():
                pairs = zip(self._score(rows), coefficients[rows], strict=True)
            objective = torch.stack([(row * factors[: len(row)].to(row)).sum() for row, factors in pairs]).sum()
            parts = torch.autograd.grad(objective, self._parameters, allow_unused=True)
            for held, part in zip(total, parts, strict=True):
                held += 0 if part is None else part
            del parts  # before the next are made

    def weights_of(self, config: TimConfig, clip: float) -> tuple[Tensor, float]:
        """Returns PPO's weights in the first update, where θ is still the trainer's old policy, so only bypass clips a
        ratio.
        """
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
    gradient_dtype: torch.dtype | None = None,
) -> Ranking:
    """`model` holds the weights that sampled `trajectories`, each of which has one advantage.

    The zero-mismatch gradient g0 comes from `reference`, exact rollouts of the same prompts with their advantages.
    Where there is no reward to give new rollouts, it comes from `trajectories` under whole-sequence importance weights.
    With a `gradient_dtype`, the gradients are taken under autocast. The weights still come from the model's own type.
    """
    sample = _Sample(model, trajectories, advantages, temperature, gradient_dtype)
    source = _Sample(model, *reference, temperature, gradient_dtype) if reference else sample
    weights = source.true_weights()
    target, variance = source.gradient_and_variance(weights)
    size = _dot(target, target)
    if not 0 < size < math.inf:
        raise TimError(f"the zero-mismatch gradient has a squared norm of {size}, so nothing can be compared with it")

    rows = {}
    weighed = {name: sample.weights_of(config, clip_ratio) for name, config in candidates.items()}
    known = None if reference else _Known(weights, target)
    for name, found in sample.gradients({name: factors for name, (factors, _) in weighed.items()}, known):
        _, dropped = weighed[name]
        cosine = _dot(found, target) / (math.sqrt(_dot(found, found) * size) or 1)
        rows[name] = Ranked(name, math.sqrt(_distance(found, target) / size), cosine, dropped)
    per_sequence = weights.amax(1)
    ess = float(per_sequence.mean() ** 2 / per_sequence.square().mean())
    ranked = sorted((rows[name] for name in candidates), key=lambda row: row.error)
    return Ranking(ranked, math.sqrt(variance / size), ess, len(weights))


def format_ranking(ranking: Ranking) -> str:
    table = [["candidate", "gradient error", "over noise", "cosine", "dropped"]]
    for row in ranking.rows:
        if ranking.noise_floor:
            over = f"{row.error / ranking.noise_floor:.2f}x"
        else:
            over = "-"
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


def _distance(left: list[Tensor], right: list[Tensor], scale: float = 1.0) -> float:
    """Returns |left - scale · right|²."""
    return sum(float(a.sub(b, alpha=scale).square_().sum()) for a, b in zip(left, right, strict=True))
