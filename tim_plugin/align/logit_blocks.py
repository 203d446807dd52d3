"""Scores from logits that exist whole, in their own type. Only a block of their rows is ever in float32."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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
    """`function(logits, tokens, temperature, sets)` on blocks of rows, joined. `temperature` has a value for each."""
    rows, shape = max(1, _BLOCK_LOGITS // logits.shape[-1]), temperature.shape
    columns = (column.flatten(0, len(shape) - 1).split(rows) for column in (logits, tokens, temperature))
    parts = [
        checkpoint(function, *block, sets and sets[index * rows : (index + 1) * rows], use_reentrant=False)
        for index, block in enumerate(zip(*columns, strict=True))
    ]
    return [torch.cat(column).unflatten(0, shape) for column in zip(*parts, strict=True)]


def whole_scores(
    logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None, entropy: bool = True
) -> tuple[Tensor, Tensor]:
    """The log-probs of `tokens`, [rows, n] with the sampled one first, and the entropy, or NaN without `entropy`."""
    logits = logits.float() / temperature[:, None]
    log_probs = restricted(logits, tokens[:, 0], sets) if sets else logits.log_softmax(-1)
    if not entropy:
        return log_probs.gather(-1, tokens), torch.full_like(temperature, torch.nan)
    return log_probs.gather(-1, tokens), logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


def shard_log_probs(
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    sets: SamplingSets | None,
    rank: int,
    ranks: int,
    add_up: Callable[[Tensor], Tensor],
) -> Tensor:
    """The log-probs of `tokens`, [..., n] with the sampled one first, where each rank has a slice of the vocabulary.

    `add_up` sums a tensor over the ranks, and passes its gradient through.
    """
    size = logits.shape[-1]

    def local(logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None) -> tuple[Tensor, Tensor]:
        logits, columns = logits.float() / temperature[:, None], tokens - rank * size
        chosen = logits.gather(1, columns.clamp(0, size - 1)).where((columns >= 0) & (columns < size), 0.0)
        if sets:
            positions, ids, whole = sets.members(tokens[:, 0], size * ranks)
            outside, here = (~whole)[:, None].repeat(1, size), ids // size == rank
            outside[positions[here], ids[here] % size] = False
            # Finite, since a slice may hold none of a set, and a row of -inf has a NaN gradient.
            logits = logits.masked_fill(outside, torch.finfo(torch.float32).min)
        return chosen, logits.logsumexp(-1, keepdim=True)

    chosen, total = in_blocks(local, logits, tokens, temperature, sets)
    totals = torch.nn.functional.pad(total, (rank, ranks - 1 - rank))
    chosen, totals = add_up(torch.cat([chosen, totals], -1)).split([tokens.shape[-1], ranks], -1)
    return chosen - totals.logsumexp(-1, keepdim=True)
