"""Runs the configured corrections over a batch, a chunk at a time: those that need only d, then those that need θ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.corrections import BUILT_IN, IN_CHUNKS
from tim_plugin.corrections.registry import Method, Options
from tim_plugin.data.accumulator import MetricAccumulator, Sums
from tim_plugin.data.batch import Batch, as_float, below
from tim_plugin.data.chunks import Chunk, in_order
from tim_plugin.step import health, metrics
from tim_plugin.step.auto_threshold import AutoThreshold, is_auto

_LEAST_WEIGHT = torch.finfo(torch.float32).tiny


class Columns(NamedTuple):
    """Tensors of one shape, [rows, tokens]. With no `old`, they are under bypass.

    `on_policy` marks the tokens that the trainer's current weights sampled; by default, all.
    """

    mask: Tensor
    rollout: Tensor
    old: Tensor | None = None
    advantages: Tensor | None = None
    log_probs: Tensor | None = None
    on_policy: Tensor | None = None

    def each(self, function: Callable[[Tensor], Tensor]) -> "Columns":
        others = (None if values is None else function(values) for values in self[2:])
        return Columns(function(self.mask), function(self.rollout), *others)

    def batch(self, old: Tensor, accumulator: MetricAccumulator | None = None, with_policy: bool = False) -> Batch:
        if with_policy:
            policy = {"advantages": self.advantages, "log_probs": self.log_probs}
        else:
            policy = {}
        return Batch(
            rollout_log_probs=self.rollout, old_log_probs=old, mask=self.mask, accumulator=accumulator, **policy
        )


class Weighing:
    """Holds the weights of one batch. Without `with_policy`, the corrections that need θ are left to the caller.

    `baselines` are what an `auto` threshold knows of the run's earlier batches.
    """

    def __init__(self, config: TimConfig, with_policy: bool = False, baselines: Sums | None = None) -> None:
        self._bypass = config.bypass
        self._baselines = baselines or {}
        self._accumulator = MetricAccumulator()
        self._before = config.active_corrections(needs_policy=False)
        self._during = config.active_corrections(needs_policy=True) if with_policy else []

    @property
    def is_rowwise(self) -> bool:
        """Returns whether a row's weights depend neither on the other rows nor on its padding."""
        return all(
            method.rowwise and method.function in BUILT_IN and not is_auto(method, options)
            for method, options in self._before + self._during
        )

    def required_chunks(self, rows: int, width: int) -> list[Chunk] | None:
        """Returns None if any will do.

        A user's correction may count on the framework's padding, and on seeing every row.
        """
        users = [method for method, _ in self._before + self._during if method.function not in BUILT_IN]
        if not users:
            return None
        if all(method.rowwise for method in users):
            return in_order(rows, width)
        return [Chunk(range(rows), width)]

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk], load: Callable[[Chunk], Columns]) -> Iterator[Tensor]:
        """Yields each chunk's weights."""

        def batches(with_policy: bool) -> Iterator[tuple[Sequence[int], Batch]]:
            for chunk in chunks:
                columns = load(chunk)
                yield chunk.rows, columns.batch(self.anchor(columns), with_policy=with_policy)

        decided = {}
        for method, options in self._before + self._during:
            parts = batches(method.uses_policy(options))
            if is_auto(method, options):
                decided[method.name] = AutoThreshold(method, options).judge_batch(
                    parts, self._baselines, self._accumulator
                )
            elif method.name in IN_CHUNKS and len(chunks) > 1:
                decided[method.name] = IN_CHUNKS[method.name](parts, **options)
        for index, chunk in enumerate(chunks):
            yield self._weigh(load(chunk), {name: factors[index] for name, factors in decided.items()})

    def read(self) -> Sums:
        """Returns the totals so far."""
        return self._accumulator.read()

    def anchor(self, columns: Columns) -> Tensor:
        """Returns the denominator of PPO's ratio."""
        return columns.rollout if self._bypass or columns.old is None else columns.old

    def _weigh(self, columns: Columns, decided: Mapping[str, Tensor]) -> Tensor:
        trainer = columns.log_probs if columns.old is None else columns.old
        anchor = self.anchor(columns)
        batch = columns.batch(columns.rollout if trainer is None else trainer, self._accumulator)
        metrics.tally_inputs(batch, trainer_side=trainer is not None)
        if trainer is not None:
            metrics.tally_mismatch(batch, columns.on_policy)
            if anchor is not trainer:
                batch = columns.batch(anchor, self._accumulator)

        weights = weigh(self._before, batch, batch.float_mask, decided)
        kept: Tensor | None = metrics.tally_kept_before_policy(batch, weights)
        if columns.log_probs is not None:
            batch = columns.batch(anchor, self._accumulator, with_policy=True)
            weights = weigh(self._during, batch, weights * batch.float_mask, decided)
            kept = None
            metrics.tally_policy(batch, with_advantages=columns.advantages is not None)
        metrics.tally_weights(batch, weights, kept)
        return weights


@torch.no_grad()
def weigh(
    corrections: list[tuple[Method, Options]],
    batch: Batch,
    weights: Tensor,
    decided: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """Returns `weights` times every correction's, of which some may be `decided` already.

    Each sees the original mask.
    """
    given = weights
    for method, options in corrections:
        factor = as_float(decided[method.name] if decided and method.name in decided else method(batch, options))
        if method.function not in BUILT_IN:
            # A user's function may divide by an empty row's length; that is harmless outside the mask.
            usable = factor.nan_to_num(0.0, 0.0, 0.0).clamp_(min=0)
            batch.accumulator.add(f"{health.BAD_WEIGHTS}{method.name}", (usable != factor) * batch.float_mask)
            factor = usable
        drops_none = factor.is_cpu and factor.amin() >= _LEAST_WEIGHT
        if drops_none:
            dropped = torch.zeros_like(batch.lengths)
        else:
            dropped = below(factor, _LEAST_WEIGHT)
        batch.log_mean(f"{method.name}/dropped_token_ratio", dropped, is_finite=True)
        if weights is given or weights.dtype != factor.dtype:
            weights = weights * factor
        else:
            weights = weights.mul_(factor)
    return weights


def loss_scale(sums: Sums, denominator: str, mean_over: str) -> float:
    """Returns the factor on a policy loss that is a mean over tokens or sequences.

    1 unless the `denominator` is "kept".
    """
    kept = sums[f"{mean_over}_before_policy"]
    if denominator == "kept" and kept:
        return sums[f"offered_{mean_over}"] / kept
    return 1.0
