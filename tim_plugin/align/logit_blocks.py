"""Scores from logits that exist whole, in their own type. Only a block of their rows is ever in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tim_plugin.data.sampling_sets import SamplingSets, restricted

# The float32 temporaries hold this many logits at a time, in the backward pass too.
_BLOCK_LOGITS = 2**24


def in_blocks(
    function: Callable[..., tuple[Tensor, ...]],
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    sets: SamplingSets | None,
) -> list[Tensor]:
    """Returns `function(logits, tokens, temperature, sets)` on blocks of rows, joined.

    `temperature` has a value for each.
    """
    shape = temperature.shape
    logits, tokens, temperature = (column.flatten(0, len(shape) - 1) for column in (logits, tokens, temperature))

    def of_block(block: Tensor, rows: slice) -> tuple[Tensor, ...]:
        return function(block, tokens[rows], temperature[rows], sets and sets[rows])

    return [column.unflatten(0, shape) for column in _InBlocks.apply(logits, of_block)]


def _blocks(logits: Tensor) -> list[slice]:
    size = max(1, _BLOCK_LOGITS // logits.shape[-1])
    return [slice(start, start + size) for start in range(0, max(len(logits), 1), size)]


class _InBlocks(torch.autograd.Function):
    """The backward pass scores each block again, and fills its rows of the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, of_block: Callable[..., tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        ctx.save_for_backward(logits)
        ctx.of_block = of_block
        ctx.set_materialize_grads(False)
        parts = [of_block(logits[rows], rows) for rows in _blocks(logits)]
        return tuple(torch.cat(column) for column in zip(*parts, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None]:
        [logits] = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for rows in _blocks(logits):
            block = logits[rows].detach().requires_grad_()
            with torch.enable_grad():
                pairs = zip(ctx.of_block(block, rows), grads, strict=True)
                terms = [
                    (score * grad[rows]).sum() for score, grad in pairs if grad is not None and score.requires_grad
                ]
            gradient[rows] = torch.autograd.grad(terms, block)[0] if terms else 0
        return gradient, None


def whole_scores(
    logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None, entropy: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns the log-probs of `tokens`, [rows, n] with the sampled one first, and the entropy, or NaN without
    `entropy`.
    """
    logits = logits.float() / temperature[:, None]
    if sets:
        log_probs = restricted(logits, tokens[:, 0], sets)
    else:
        log_probs = logits.log_softmax(-1)
    if not entropy:
        return log_probs.gather(-1, tokens), torch.full_like(temperature, torch.nan)
    return log_probs.gather(-1, tokens), logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


def shard_scores(
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    sets: SamplingSets | None,
    rank: int,
    ranks: int,
    add_up: Callable[[Tensor], Tensor],
    entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns `whole_scores`, where each rank has a slice of the vocabulary, and `tokens` are [..., n].

    `add_up` sums a tensor over the ranks, and passes its gradient through.
    """
    size = logits.shape[-1]

    def local(logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None) -> tuple[Tensor, ...]:
        logits = logits.float() / temperature[:, None]
        columns = tokens - rank * size
        chosen = logits.gather(1, columns.clamp(0, size - 1)).where((columns >= 0) & (columns < size), 0.0)
        # The entropy is over the whole vocabulary. It follows from each slice's mass and mean logit.
        if entropy:
            for_entropy = [logits.logsumexp(-1), (logits.softmax(-1) * logits).sum(-1)]
        else:
            for_entropy = []
        if sets:
            positions, ids, whole = sets.members(tokens[:, 0], size * ranks)
            outside = (~whole)[:, None].repeat(1, size)
            here = ids // size == rank
            outside[positions[here], ids[here] % size] = False
            # Finite, since a slice may hold none of a set, and a row of -inf has a NaN gradient.
            logits = logits.masked_fill(outside, torch.finfo(torch.float32).min)
        return chosen, torch.stack([logits.logsumexp(-1), *for_entropy], -1)

    chosen, own = in_blocks(local, logits, tokens, temperature, sets)
    by_rank = torch.nn.functional.pad(own[..., None], (rank, ranks - 1 - rank))
    summed = add_up(torch.cat([chosen, by_rank.flatten(-2)], -1))
    chosen, kept_mass, *for_entropy = summed.split([tokens.shape[-1], *[ranks] * own.shape[-1]], -1)
    log_probs = chosen - kept_mass.logsumexp(-1, keepdim=True)
    if not entropy:
        return log_probs, None
    mass, mean_logit = for_entropy
    return log_probs, mass.logsumexp(-1) - (mass.softmax(-1) * mean_logit).sum(-1)
