"""The log-probs that an engine's sampler reports, through the very operations of the trainer's `exact_scores`."""

import torch
from torch import Tensor

from tim_plugin.exact import kernels


def log_softmax(logits: Tensor) -> Tensor:
    return kernels.softmax(logits, log=True)


def token_log_probs(logits: Tensor, ids: Tensor) -> Tensor:
    """The result is shaped [rows, ids]."""
    return log_softmax(logits).gather(-1, ids.long())


def divide_(logits: Tensor, temperatures: Tensor) -> None:
    """Divides each row by its own value, correctly rounded, which Triton's division is not.

    A greedy row, at 0, stays as it is.
    """
    logits.div_(temperatures.where(temperatures != 0, 1.0).unsqueeze(1))


def within_nucleus(logits: Tensor, tokens: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """Returns `logits` with -inf outside the set that SGLang draws from, whose top-p counts the unscaled probabilities.

    The drawn token is always kept. A greedy row, and one that has no top-k to bound its set, is kept whole.
    """
    vocabulary = logits.shape[-1]
    probs, order = logits.softmax(-1).sort(descending=True)
    ranks = torch.arange(vocabulary, device=logits.device)
    is_cut = (ranks >= top_ks[:, None]) | (probs.cumsum(-1) - probs > top_ps[:, None])
    is_cut &= ((top_ks > 1) & (top_ks < vocabulary))[:, None]
    outside = torch.empty_like(is_cut).scatter_(-1, order, is_cut)
    outside.scatter_(-1, tokens.long()[:, None], False)
    return logits.masked_fill(outside, -torch.inf)
