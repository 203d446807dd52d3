"""Picks the rows of each step's batch that the guard examines, and keeps a few from the latest steps."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tim_plugin.data.rollouts import Rollouts, Rows, as_array
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.evidence.captures import CaptureStats
from tim_plugin.doctor.kl_stats import KLStats
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.trend import StepKL

# Each step examines a uniform sample of at most this many rows and tokens, and the worst rows of the whole batch.
_ROWS = 64
_TOKENS = 1 << 17
_WORST = 4
# More of the worst are taken if their mean gap is this many times the median row's. Others would bias the sample.
_MOST_WORST = 16
_STANDS_OUT = 3
# However long they are, fewer rows than this show no pattern across rows.
_FEWEST_ROWS = 8
# So many sound batches are held in memory, each with at most so many rows and tokens.
_HELD_BATCHES = 3
_HELD_ROWS = 8
_HELD_TOKENS = 1 << 15


@dataclass(frozen=True)
class Examined:
    """`trainer` is shaped like the batch. `rows` are those that `stats` is of, worst first, as `parsed`.

    `level` is of the `uniform` sample among them, since the worst rows would bias it.
    """

    rollouts: Rollouts
    trainer: Rows
    rows: list[int]
    parsed: list[Row]
    uniform: list[int]
    stats: CaptureStats
    level: StepKL | None


def examine(rollouts: Rollouts, trainer: Rows, rows: Sequence[int], step: int, info: RunInfo, **sync: Any) -> Examined:
    """`trainer` is filled in at `rows`."""
    count = min(_ROWS, max(_FEWEST_ROWS, _TOKENS // max(rollouts.lengths)))
    uniform = list(rows)
    chosen = uniform
    if len(rows) > count:
        uniform = random.Random(step).sample(uniform, count)
        chosen = list(dict.fromkeys([*worst_rows(rollouts, trainer, list(rows)), *uniform]))
    parsed = dict(zip(rows_of(rollouts, trainer, chosen, step, info, **sync), chosen, strict=True))
    stats = CaptureStats.of(parsed)
    sound = stats.sound_tokens(list(parsed))
    current = sound.where((sound.lag == 0) & sound.spread([parsed[row] in uniform for row in sound.rows]))
    if len(current):
        level = StepKL(KLStats.of(current.k3), float(current.uncertainty.mean()))
    else:
        level = None
    return Examined(rollouts, trainer, chosen, list(parsed), uniform, stats, level)


class RecentBatches:
    """Copies of a few rows of the latest sound steps, to be saved when an incident opens."""

    def __init__(self) -> None:
        self._held: deque[tuple[int, Rollouts, Mapping[str, object]]] = deque(maxlen=_HELD_BATCHES)

    def hold(self, step: int, examined: Examined, facts: Mapping[str, object]) -> None:
        rows = examined.uniform[:_HELD_ROWS]
        lengths = np.cumsum([len(examined.rollouts.token_ids[row]) for row in rows])
        rows = rows[: max(int(np.searchsorted(lengths, _HELD_TOKENS)), 1)]
        self._held.append((step, examined.rollouts.copy_of(rows, examined.trainer), facts))

    def take(self) -> list[tuple[int, Rollouts, Mapping[str, object]]]:
        """Returns each step with its rows and its facts, the latest first."""
        held = list(reversed(self._held))
        self._held.clear()
        return held


def rows_of(
    rollouts: Rollouts, trainer: Rows | None, rows: Sequence[int], step: int, info: RunInfo, **sync: Any
) -> Iterator[Row]:
    """Yields some rows of a batch, as the doctor holds them, with what is known of the last `sync`."""
    columns = rollouts.mask, rollouts.rollout_log_probs, rollouts.rollout_log_probs if trainer is None else trainer
    for index in rows:
        ids = rollouts.token_ids[index].numpy()
        prompt = rollouts.prompt_lengths[index]
        audit = rollouts.audits[index]
        mask = np.zeros(len(ids), bool)
        engine, old, lag = np.zeros((3, len(ids)))
        mask[prompt:], engine[prompt:], old[prompt:] = (
            as_array(column[index])[: len(ids) - prompt] for column in columns
        )
        versions = audit.versions if audit else []
        for start, end, version in versions:
            lag[start:end] = max(rollouts.trainer_version - version, 0)
        if not versions and info.max_lag != 0:
            lag[:] = 1  # in an asynchronous run, a token of unknown age may well be old
        row = Row(
            f"trajectory {rollouts.ids[index]}",
            ids,
            mask,
            engine,
            None if trainer is None else old,
            lag,
            info,
            **sync,
        )
        row.step = step
        row.trainer_version = rollouts.trainer_version if versions else None
        if images := rollouts.images(index):
            row.image_difference = images.difference
        yield row


def worst_rows(rollouts: Rollouts, trainer: Rows, rows: list[int]) -> list[int]:
    """Returns the worst of `rows`, worst first."""
    sums, lengths = np.array([rollouts.gap(row, trainer) for row in rows]).T
    lengths = lengths.clip(min=1)
    means = sums / lengths
    usual = np.median(means)
    # As a standard score, so that neither the longest rows nor the shortest always lead.
    order = ((usual - means) * np.sqrt(lengths)).argsort()[:_MOST_WORST]
    return [rows[place] for place in order[(np.arange(len(order)) < _WORST) | (means[order] > _STANDS_OUT * usual)]]
