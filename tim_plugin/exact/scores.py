"""The trainer's log-probs from its logits, through the very operations with which the engine reports them."""

import functools

import torch
from torch import Tensor

from tim_plugin.align.logit_blocks import in_blocks
from tim_plugin.data.sampling_sets import SamplingSets, log_probs_over_sets
from tim_plugin.exact.mode import exact_kernels


def exact_scores(
    logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None, entropy: bool = True
) -> list[Tensor]:
    """The log-probs of `tokens` and the entropy, float32 and shaped like them. Without `entropy`, that is NaN."""
    return in_blocks(functools.partial(_score, entropy=entropy), logits, tokens, temperature, sets)


def _score(
    logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None, entropy: bool
) -> tuple[Tensor, Tensor]:
    with exact_kernels():
        logits = logits.float() / temperature[:, None]
        whole = logits.log_softmax(-1)
        chosen = log_probs_over_sets(logits, tokens, sets) if sets else whole.gather(-1, tokens[:, None])[:, 0]
    return chosen, -(whole.exp() * whole).sum(-1) if entropy else torch.full_like(chosen, torch.nan)
