"""The corrections and metrics of a batch whose rows each have their own length."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tim_plugin.config import TimConfig
from tim_plugin.data.accumulator import MetricAccumulator, Sums
from tim_plugin.data.chunks import Chunk, by_length
from tim_plugin.data.rollouts import Measured, Rollouts, Rows, padded
from tim_plugin.step import metrics
from tim_plugin.step.audits import measurable
from tim_plugin.step.weighing import Columns, Weighing, loss_scale


def correct_rows(
    config: TimConfig, rollouts: Rollouts, mean_over: str, baselines: Sums | None = None
) -> tuple[list[Tensor], Sums]:
    """Returns each row's weights that need no θ, with the denominator's scale in them, and the totals."""
    weighing = Weighing(config, baselines=baselines)
    lengths = rollouts.lengths
    width = max(rollouts.width, *lengths, 1)
    chunks = weighing.required_chunks(len(lengths), width) or by_length(lengths)
    parts = weighing.run(chunks, functools.partial(_load, rollouts, rollouts.old_log_probs))
    packed = torch.empty(sum(lengths), dtype=torch.float32)
    weights = list(packed.split(lengths))
    for chunk, part in zip(chunks, parts, strict=True):
        for row, values in zip(chunk.rows, part.numpy(), strict=True):
            weights[row].numpy()[:] = values[: lengths[row]]
    sums = weighing.read()
    packed.mul_(loss_scale(sums, config.denominator, mean_over))
    return weights, sums


def can_correct_shards(config: TimConfig) -> bool:
    """Returns whether each rank can find its own rows' weights, with no statistic of the whole batch."""
    return not config.bypass and config.denominator != "kept" and Weighing(config).is_rowwise


def correct_shard(config: TimConfig, rollouts: Rollouts) -> tuple[list[Tensor], Measured]:
    """Does one rank's part of `correct_rows`, for a config that allows it."""
    rollouts = measurable(rollouts)
    assert rollouts.old_log_probs is not None
    weights, totals = correct_rows(config, rollouts, "tokens")  # the mean matters only to the kept denominator
    gaps = [rollouts.gap(row, rollouts.old_log_probs) for row in range(len(weights))]
    return weights, Measured(totals, gaps)


def measure_rows(rollouts: Rollouts, trainer: Rows, rows: Sequence[int]) -> Sums:
    """Returns the totals of the mismatch on `rows` alone."""
    accumulator = MetricAccumulator()
    for places, width in by_length([rollouts.lengths[row] for row in rows]):
        columns = _load(rollouts, trainer, Chunk([rows[place] for place in places], width))
        assert columns.old is not None
        batch = columns.batch(columns.old, accumulator)
        metrics.tally_inputs(batch, trainer_side=True)
        metrics.tally_mismatch(batch, columns.on_policy)
    return accumulator.read()


def _load(rollouts: Rollouts, trainer: Rows | None, chunk: Chunk) -> Columns:
    def column(values: Rows) -> Tensor:
        return padded([values[row] for row in chunk.rows], chunk.width)

    return Columns(
        column(rollouts.mask),
        column(rollouts.rollout_log_probs),
        None if trainer is None else column(trainer),
        on_policy=padded([torch.from_numpy(rollouts.on_policy(row)) for row in chunk.rows], chunk.width),
    )
