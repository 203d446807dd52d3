"""Watches a live run: the cheap hypotheses on each step's batch."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from tim_plugin.data.facts import Facts
from tim_plugin.data.findings import Finding, ranked
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.doctor import shapes
from tim_plugin.doctor.rows import Array, Row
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
        self, rollouts: Rollouts, trainer: Tensor, rows: Sequence[int], step: int, sync_verified: float | None
    ) -> tuple[list[Finding], list[int]]:
        """The findings, and the rows that show them. `trainer` is shaped like the batch, and filled in at `rows`."""
        if not rows:
            return [], []
        sampled, rollout = rollouts.mask.bool().numpy(), rollouts.rollout_log_probs.float().numpy()
        scores = trainer.float().numpy()
        count = min(_ROWS, max(_FEWEST_ROWS, _TOKENS // sampled.shape[1]))
        chosen = list(rows)
        if len(rows) > count:
            worst = np.asarray(rows)[_worst(rollouts, trainer, list(rows))].tolist()
            chosen = list(dict.fromkeys([*worst, *random.Random(step).sample(chosen, count)]))

        examined = (self._row(rollouts, row, sampled[row], rollout[row], scores[row], step) for row in chosen)
        survey = Survey.of(replace(row, sync_verified=sync_verified) for row in examined)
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

    def _row(self, rollouts: Rollouts, index: int, sampled: Array, rollout: Array, trainer: Array, step: int) -> Row:
        ids, prompt, audit = rollouts.token_ids[index].numpy(), rollouts.prompt_lengths[index], rollouts.audits[index]
        mask, columns = np.zeros(len(ids), bool), np.zeros((3, len(ids)))
        response = len(ids) - prompt
        mask[prompt:], columns[0, prompt:], columns[1, prompt:] = (
            sampled[:response],
            rollout[:response],
            trainer[:response],
        )
        for start, end, version in audit.versions if audit else ():
            columns[2, start:end] = max(rollouts.trainer_version - version, 0)
        if not (audit and audit.versions) and self._facts.max_lag != 0:
            columns[2] = 1  # in an asynchronous run, a token of unknown age may well be old
        row = Row(
            f"trajectory {rollouts.ids[index]}",
            ids,
            mask,
            columns[0],
            columns[1],
            columns[2],
            step=step,
            **vars(self._facts),
        )
        row.trainer_version = rollouts.trainer_version if audit and audit.versions else None
        return row


def _worst(rollouts: Rollouts, trainer: Tensor, rows: list[int]) -> Array:
    """Places in `rows`, worst first."""
    differences = trainer.float() - rollouts.rollout_log_probs.float()
    sums = differences.abs_().nan_to_num_(0, 0, 0).mul_(rollouts.mask).sum(-1).numpy()[rows]
    lengths = rollouts.mask.bool().sum(-1).numpy()[rows].clip(min=1)
    means = sums / lengths
    usual = np.median(means)
    # As a standard score, so that neither the longest rows nor the shortest always lead.
    order = ((usual - means) * np.sqrt(lengths)).argsort()[:_MOST_WORST]
    return order[(np.arange(len(order)) < _WORST) | (means[order] > _STANDS_OUT * usual)]
