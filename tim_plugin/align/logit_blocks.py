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
    """`whole_scores`, where each rank has a slice of the vocabulary, and `tokens` are [..., n].

    `add_up` sums a tensor over the ranks, and passes its gradient through.
    """
    size = logits.shape[-1]

    def local(logits: Tensor, tokens: Tensor, temperature: Tensor, sets: SamplingSets | None) -> tuple[Tensor, ...]:
        logits = logits.float() / temperature[:, None]
        columns = tokens - rank * size
        chosen = logits.gather(1, columns.clamp(0, size - 1)).where((columns >= 0) & (columns < size), 0.0)
        # The entropy is over the whole vocabulary. It follows from each slice's mass and mean logit.
        for_entropy = [logits.logsumexp(-1), (logits.softmax(-1) * logits).sum(-1)] if entropy else []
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
