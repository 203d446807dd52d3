"""A gate on the divergence between the rollout and the trainer, over two outcomes: this token, or any other."""

import math
from typing import Literal

import torch
from torch import Tensor

from tim_plugin.corrections.outliers import AUTO, Threshold
from tim_plugin.corrections.registry import Options, register_correction
from tim_plugin.data.batch import Batch

# Probabilities stay this far from 0 and 1, where the KL is infinite.
_MARGIN = 1e-6


def _needs_policy(options: Options) -> bool:
    return options["policy"] == "current" or options["direction"] == "away"


def _check(options: Options) -> None:
    if options["direction"] == "away" and options["level"] != "token":
        raise ValueError("direction=away asks where the update pushes one token, so it needs level=token.")
    if options["threshold"] == AUTO and options["level"] != "sequence":
        raise ValueError("threshold=auto compares rows, so it needs level=sequence. Give a number for tokens.")


@register_correction("divergence_gate", needs_policy=_needs_policy, rowwise=True, check=_check)
def divergence_gate(
    batch: Batch,
    threshold: Threshold,
    measure: Literal["tv", "kl", "max_kl"] = "tv",
    level: Literal["token", "sequence"] = "token",
    policy: Literal["old", "current"] = "old",
    direction: Literal["any", "away"] = "any",
) -> Tensor:
    """Keep a token whose divergence is ≤ threshold, or a sequence whose mean divergence is.

    With q the rollout's probability, p the trainer's and B the KL of two outcomes: `tv` = |p - q|, `kl` = B(q, p),
    and `max_kl` = max(B(q, p), B(p, q)). `away` drops a token only if A·(p - q) > 0, as DPPO does (arXiv 2602.04879).
    Under `auto`, `row_scores` is called instead.
    """
    log_q, log_p = _sides(batch, policy)
    divergence = _divergence(batch, log_q, log_p, measure)
    if level == "sequence":
        return batch.sequence_mean(divergence) <= float(threshold)
    within = divergence <= float(threshold)
    if direction == "away":
        return within | (batch.advantages * (log_p - log_q) <= 0)
    return within


def row_scores(batch: Batch, measure: str, policy: str, **_: object) -> Tensor:
    return batch.sequence_mean(_divergence(batch, *_sides(batch, policy), measure))


def _sides(batch: Batch, policy: str) -> tuple[Tensor, Tensor]:
    """Returns log q and log p."""
    trainer = batch.old_log_probs if policy == "old" else batch.log_probs.detach()
    bounds = math.log(_MARGIN), math.log1p(-_MARGIN)
    return batch.rollout_log_probs.clamp(*bounds), trainer.clamp(*bounds)


def _divergence(batch: Batch, log_q: Tensor, log_p: Tensor, measure: str) -> Tensor:
    if measure == "tv":
        divergence = (log_p.exp() - log_q.exp()).abs_()
    else:
        divergence = _binary_kl(log_q, log_p)
        if measure == "max_kl":
            divergence = torch.maximum(divergence, _binary_kl(log_p, log_q))
    batch.log_mean("divergence_gate/divergence", divergence)
    return divergence


def _binary_kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    """Uses expm1, since float32 has few digits left for 1 - a where a is near 1."""
    rest_a = -log_a.expm1()
    rest_b = -log_b.expm1()
    return (log_a.exp() * (log_a - log_b) + rest_a * (rest_a / rest_b).log_()).clamp_(min=0)
