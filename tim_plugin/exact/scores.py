"""The trainer's log-probs from its logits, through the very operations with which the engine reports them."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tim_plugin.data.sampling_sets import SamplingSets, log_probs_over_sets
from tim_plugin.exact.mode import exact_kernels

# The float32 temporaries hold this many logits at a time, in the backward pass too.
_BLOCK_LOGITS = 2**24


def exact_scores(
    logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None, entropy: bool = True
) -> list[Tensor]:
    """The log-probs of `tokens` and the entropy, float32 and shaped like them. Without `entropy`, that is NaN."""
    rows = max(1, _BLOCK_LOGITS // logits.shape[-1])
    columns = (logits.flatten(0, -2), tokens.flatten(), temperature.flatten())
    parts = [
        checkpoint(_score, *block, sets and sets[index * rows : (index + 1) * rows], entropy, use_reentrant=False)
        for index, block in enumerate(zip(*(column.split(rows) for column in columns), strict=True))
    ]
    return [torch.cat(column).view(tokens.shape) for column in zip(*parts, strict=True)]


def _score(
    logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None, entropy: bool
) -> tuple[Tensor, Tensor]:
    with exact_kernels():
        logits = logits.float() / temperature[:, None]
        whole = logits.log_softmax(-1)
        chosen = log_probs_over_sets(logits, tokens, sets) if sets else whole.gather(-1, tokens[:, None])[:, 0]
    return chosen, -(whole.exp() * whole).sum(-1) if entropy else torch.full_like(chosen, torch.nan)
