"""Runs a correction whose threshold is `auto`, and remembers the level of the run's earlier batches."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from tim_plugin.corrections import ROW_SCORES, outliers
from tim_plugin.corrections.registry import Method, Options
from tim_plugin.data.accumulator import MetricAccumulator, Sums
from tim_plugin.data.batch import Batch

_PREFIX = "baseline/"
# Each batch leaves the earlier ones this much of their weight.
_MEMORY = 0.8
# No row is dropped that the threshold of arXiv 2605.14220, 0.001, would keep.
_FLOOR = 0.001 / outliers.FACTOR
# θ is the old policy in a step's first update and while the learning rate warms up, which says nothing of later ones.
_POLICY_FLOOR = 0.001


def is_auto(method: Method, options: Options) -> bool:
    return method.name in ROW_SCORES and outliers.AUTO in options.values()


def remember(baselines: Mapping[str, float], sums: Mapping[str, float]) -> Sums:
    """Returns the run's `baselines`, after a batch with these totals over all ranks."""
    new = {key: value for key, value in sums.items() if key.startswith(_PREFIX)}
    return {**baselines, **{key: _MEMORY * baselines.get(key, 0.0) + value for key, value in new.items()}}


class AutoThreshold:
    """One correction's."""

    def __init__(self, method: Method, options: Options) -> None:
        self.name = method.name
        self._options = options
        self._floor = _POLICY_FLOOR if method.uses_policy(options) else _FLOOR
        self._numerator_key = f"{_PREFIX}{method.name}/log_score"
        self._denominator_key = f"{_PREFIX}{method.name}/weight"
        # On this rank. They become tensors, so that no forward pass waits for the device.
        self._rows: Tensor | int = 0
        self._dropped: Tensor | int = 0
        self._rows_of_last_update: Tensor | int = 0

    def judge_batch(
        self,
        chunks: Iterable[tuple[Sequence[int], Batch]],
        baselines: Mapping[str, float],
        accumulator: MetricAccumulator,
    ) -> list[Tensor]:
        """Returns which rows to keep of each part of a whole batch, given with the numbers of its rows."""
        numbers = []
        scores_by_chunk = []
        lengths_by_chunk = []
        for rows, batch in chunks:
            batch.accumulator = accumulator
            numbers.append(rows)
            scores_by_chunk.append(ROW_SCORES[self.name](batch, **self._options))
            lengths_by_chunk.append(batch.lengths)
        scores = _in_row_order(scores_by_chunk, numbers)
        lengths = _in_row_order(lengths_by_chunk, numbers)

        log_scores, weights = self._accumulate_level(scores, lengths, accumulator)
        numerator = log_scores.sum() + _MEMORY * baselines.get(self._numerator_key, 0.0)
        denominator = weights.sum() + _MEMORY * baselines.get(self._denominator_key, 0.0)
        level = (numerator / denominator).exp().nan_to_num(self._floor)  # NaN if there has been no token yet
        keep = ~self._find_outliers(scores, lengths, level, outliers.allowance(lengths.sign().sum()), accumulator)
        return [keep] if len(numbers) == 1 else [keep[list(rows)] for rows in numbers]

    def judge_micro_batch(self, batch: Batch, baselines: Mapping[str, float]) -> Tensor:
        """Returns which rows to keep. The level is that of earlier updates alone, and so the same in every forward
        pass.

        A rank cannot know what the others drop, so each keeps to the budget on its own rows.
        """
        scores = ROW_SCORES[self.name](batch, **self._options)
        self._accumulate_level(scores, batch.lengths, batch.accumulator)
        weight = baselines.get(self._denominator_key)
        if weight:
            level = math.exp(baselines[self._numerator_key] / weight)
        else:
            level = self._floor

        self._rows = rows = self._rows + batch.lengths.sign().sum()
        allowed = outliers.allowance(rows.clamp(min=self._rows_of_last_update)) - self._dropped
        dropped = self._find_outliers(scores, batch.lengths, level, allowed, batch.accumulator)
        self._dropped = self._dropped + dropped.sum()
        return ~dropped

    def end_update(self) -> None:
        self._rows_of_last_update = self._rows
        self._rows = 0
        self._dropped = 0

    def _accumulate_level(
        self, scores: Tensor, lengths: Tensor, accumulator: MetricAccumulator
    ) -> tuple[Tensor, Tensor]:
        log_scores, weights = outliers.level_terms(scores, lengths, self._floor)
        accumulator.add(self._numerator_key, log_scores)
        accumulator.add(self._denominator_key, weights)
        return log_scores, weights

    def _find_outliers(
        self, scores: Tensor, lengths: Tensor, level: Tensor | float, allowed: Tensor, accumulator: MetricAccumulator
    ) -> Tensor:
        accumulator.add(f"mean/{self.name}/auto_threshold", lengths.double() * level * outliers.FACTOR)
        accumulator.add(f"count/{self.name}/auto_threshold", lengths)
        return outliers.find_outliers(scores, lengths, level, allowed)


def _in_row_order(parts: list[Tensor], numbers: list[Sequence[int]]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    order = torch.tensor([row for rows in numbers for row in rows]).argsort()
    return torch.cat(parts)[order]
