"""Watches a live run: the cheap hypotheses on each step's batch."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tim_plugin.data.facts import Facts
from tim_plugin.data.findings import Finding, ranked
from tim_plugin.data.rollouts import Rollouts, Rows, as_array
from tim_plugin.doctor import shapes
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.survey import Survey

# Each step examines a uniform sample of at most this many rows and tokens, and the worst rows of the whole batch.
_ROWS, _TOKENS, _WORST = 64, 1 << 17, 4
# More of the worst are taken if their mean gap is this many times the median row's. Others would bias the sample.
_MOST_WORST, _STANDS_OUT = 16, 3
# However long they are, fewer rows than this show no pattern across rows.
_FEWEST_ROWS = 8
# Non-finite tokens are dropped and warned of in any case. More than this share is an anomaly.
_NON_FINITE = 0.01


class BatchCheck:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._first_step: dict[int, tuple[int, float, float]] = {}

    def examine(
        self, rollouts: Rollouts, trainer: Rows, rows: Sequence[int], step: int, sync_verified: float | None
    ) -> tuple[list[Finding], list[int]]:
        """The findings, and the rows that show them. `trainer` is shaped like the batch, and filled in at `rows`."""
        if not rows:
            return [], []
        count = min(_ROWS, max(_FEWEST_ROWS, _TOKENS // max(rollouts.lengths)))
        chosen = list(rows)
        if len(rows) > count:
            worst = worst_rows(rollouts, trainer, list(rows))
            chosen = list(dict.fromkeys([*worst, *random.Random(step).sample(chosen, count)]))

        survey = Survey.of(rows_of(rollouts, trainer, chosen, step, self._facts, sync_verified=sync_verified))
        findings = [
            each for each in shapes.certain_findings(survey) if each.cause != "non_finite" or each.share > _NON_FINITE
        ]
        steps = survey.by_step.means()
        shape = shapes.from_shape(survey, self._first_step | steps)
        if shape:
            findings.append(shape)
        elif not self._first_step:
            self._first_step = steps
        return ranked(findings), chosen


def rows_of(
    rollouts: Rollouts, trainer: Rows | None, rows: Sequence[int], step: int, facts: Facts, **sync: Any
) -> Iterator[Row]:
    """Some rows of a batch, as the doctor holds them, with what is known of the last `sync`."""
    columns = rollouts.mask, rollouts.rollout_log_probs, rollouts.rollout_log_probs if trainer is None else trainer
    for index in rows:
        ids, prompt, audit = rollouts.token_ids[index].numpy(), rollouts.prompt_lengths[index], rollouts.audits[index]
        mask, (engine, old, lag) = np.zeros(len(ids), bool), np.zeros((3, len(ids)))
        mask[prompt:], engine[prompt:], old[prompt:] = (as_array(each[index])[: len(ids) - prompt] for each in columns)
        versions = audit.versions if audit else []
        for start, end, version in versions:
            lag[start:end] = max(rollouts.trainer_version - version, 0)
        if not versions and facts.max_lag != 0:
            lag[:] = 1  # in an asynchronous run, a token of unknown age may well be old
        row = Row(
            f"trajectory {rollouts.ids[index]}",
            ids,
            mask,
            engine,
            None if trainer is None else old,
            lag,
            **vars(facts),
            **sync,
        )
        row.step, row.trainer_version = step, rollouts.trainer_version if versions else None
        yield row


def worst_rows(rollouts: Rollouts, trainer: Rows, rows: list[int]) -> list[int]:
    """The worst of `rows`, worst first."""
    compared = (rollouts.compared(row, trainer) for row in rows)
    sums, lengths = np.array([(np.abs(d).sum(), max(np.count_nonzero(usable), 1)) for usable, d in compared]).T
    means = sums / lengths
    usual = np.median(means)
    # As a standard score, so that neither the longest rows nor the shortest always lead.
    order = ((usual - means) * np.sqrt(lengths)).argsort()[:_MOST_WORST]
    return [rows[place] for place in order[(np.arange(len(order)) < _WORST) | (means[order] > _STANDS_OUT * usual)]]
