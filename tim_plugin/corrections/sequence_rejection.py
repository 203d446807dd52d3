"""Sequence-level rejection sampling."""

from typing import Literal

from torch import Tensor

from tim_plugin.corrections.outliers import Threshold, peak_score, signed_mean_score
from tim_plugin.corrections.registry import register_correction
from tim_plugin.data.batch import Batch, clamp, k3


@register_correction("sequence_rejection", needs_policy=lambda options: options["ratio"] == "ppo", rowwise=True)
def sequence_rejection(
    batch: Batch,
    threshold: Threshold,
    ratio: Literal["corr", "ppo"] = "corr",
    estimator: Literal["k1", "k2", "k3"] = "k3",
    reduce: Literal["mean", "sum", "max"] = "mean",
) -> Tensor:
    """Keep a sequence when |S| ≤ threshold, where S reduces an estimator of the ratio q over its tokens.

    k1 = -log q, k2 = (log q)² / 2 and k3 = q - 1 - log q; q is old / rollout (`corr`) or θ / old (`ppo`).
    The variants are those compared in arXiv 2605.14220. Under `auto`, `row_scores` is called instead.
    """
    return _statistic(batch, ratio, estimator, reduce) <= float(threshold)


def row_scores(batch: Batch, ratio: str, estimator: str, reduce: str, **_: object) -> Tensor:
    """Each row is held against what is usual for its length, so `sum` drops the same rows as `mean`."""
    if reduce == "max":
        return peak_score(_statistic(batch, ratio, estimator, "max"), batch.lengths)
    means = _statistic(batch, ratio, estimator, "mean")
    return signed_mean_score(means, batch.lengths) if estimator == "k1" else means


def _statistic(batch: Batch, ratio: str, estimator: str, reduce: str) -> Tensor:
    if ratio == "corr":
        log_q = batch.clamped_log_ratio
    else:
        log_q = clamp(batch.ppo_log_ratio)
    if estimator == "k3":
        estimate = batch.k3 if ratio == "corr" else k3(log_q.exp())
    else:
        estimate = -log_q if estimator == "k1" else log_q.square() / 2

    if reduce == "max":
        return estimate.abs().amax(-1, keepdim=True)
    if (estimator, ratio) == ("k3", "corr"):
        total = batch.k3_sums.abs()
    else:
        total = estimate.sum(-1, keepdim=True).abs()
    return total if reduce == "sum" else total / batch.lengths.clamp(min=1)
