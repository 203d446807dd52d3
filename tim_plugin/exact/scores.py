"""The trainer's log-probs from its logits, through the very operations with which the engine reports them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tim_plugin.align.logit_blocks import in_blocks
from tim_plugin.data.sampling_sets import SamplingSets, log_probs_over_sets
from tim_plugin.exact.mode import exact_kernels

# Its exponential is 0, as that of the engine's -inf is, and a loss can still multiply it by a mask.
_NEVER = -1e4


class LogitMask:
    """The tokens that an engine never samples: those from `limit` on, and the `banned`."""

    def __init__(self, limit: int, banned: Sequence[int] = ()) -> None:
        self._limit = limit
        self._banned = list(banned)
        self._masks: dict[torch.device, Tensor] = {}

    def __call__(self, logits: Tensor, fill: float = -torch.inf) -> Tensor:
        if self._limit >= logits.shape[-1] and not self._banned:
            return logits
        if logits.device not in self._masks:
            mask = torch.arange(logits.shape[-1], device="cpu") >= self._limit
            mask[self._banned] = True
            self._masks[logits.device] = mask.to(logits.device)
        return logits.masked_fill(self._masks[logits.device], fill)


def exact_scores(
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    sets: SamplingSets | None,
    entropy: bool = True,
    mask: LogitMask | None = None,
) -> list[Tensor]:
    """Returns the log-probs of `tokens` and the entropy, float32 and shaped like them.

    Without `entropy`, that is NaN.
    """
    return in_blocks(functools.partial(_score, entropy=entropy, mask=mask), logits, tokens, temperature, sets)


def _score(
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    sets: SamplingSets | None,
    entropy: bool,
    mask: LogitMask | None,
) -> tuple[Tensor, Tensor]:
    with exact_kernels():
        logits = logits.float() / temperature[:, None]
        if mask:
            logits = mask(logits, _NEVER)
        whole = logits.log_softmax(-1)
        if sets:
            chosen = log_probs_over_sets(logits, tokens, sets)
        else:
            chosen = whole.gather(-1, tokens[:, None])[:, 0]
    return chosen, -(whole.exp() * whole).sum(-1) if entropy else torch.full_like(chosen, torch.nan)
