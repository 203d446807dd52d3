"""Log-probs and entropy from a float32 head, a block of the vocabulary at a time: the logits never exist whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tim_plugin.align.head import operands
from tim_plugin.align.products import (
    add_product,
    as_factor,
    matmul32,
    require_tensor_cores,
    vocabulary_blocks,
    without_autocast,
)
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.errors import TimError

# A block holds at most this many logits, and this share of the vocabulary.
_BLOCK_LOGITS = 2**26
_MIN_BLOCKS = 32
# Each block reads the hidden states and adds to their float32 gradient. With fewer rows than this, that would move
# more bytes than the logits do, and the cost would grow with the square of the tokens.
_MIN_ROWS = 2048
# Tensor cores work on tiles of this many rows.
_TILE_ROWS = 64


class VocabularyShard(NamedTuple):
    """This rank's place among those that each hold an equal run of the head's rows."""

    rank: int
    ranks: int
    # Stacks the ranks' tensors, in their order, along a new last dimension.
    gather: Callable[[Tensor], Tensor]


def head_log_probs(
    hidden_states: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    vocabulary: int | None = None,
    sets: SamplingSets | None = None,
    others: Tensor | None = None,
    entropy: bool = True,
    shard: VocabularyShard | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probs of `tokens` and the entropy, each float32, shaped like `tokens` and differentiable.

    The logits are softcap(scale · (hidden_states @ weightᵀ + bias)) / temperature, which is a number or one for
    each token. `sets`, one for each token in flattened order, restrict the log-probs but not the entropy.
    With `others`, [..., k] more ids for each token, the log-probs are [..., 1 + k], the token's own first.
    With `vocabulary`, the rows of `weight` after that many are padding, and have no logits.
    Without `entropy`, that is NaN. Its gradient is computed only if a backward pass reaches it.
    With `shard`, `weight` has only this rank's rows, and the gradient of `hidden_states` is this rank's term of a sum.
    """
    if hidden_states.shape[:-1] != tokens.shape:
        raise TimError(f"hidden states shaped {list(hidden_states.shape)} do not match tokens {list(tokens.shape)}")
    if scale < 0:
        raise TimError(f"the logits are scaled by {scale}; fp32_lm_head needs a scale of 0 or more")
    temperatures = torch.as_tensor(temperature, dtype=torch.float32, device=tokens.device).expand(tokens.shape)
    scored = tokens[..., None] if others is None else torch.cat([tokens[..., None], others], -1)
    first = shard.rank * len(weight) if shard else 0
    rows = len(weight) * (shard.ranks if shard else 1)
    vocabulary = min(vocabulary or rows, rows)
    _require(
        ((scored >= 0) & (scored < vocabulary) & (temperatures[..., None] > 0)).all(),
        f"expected token ids from 0 to {vocabulary - 1} and a temperature above 0",
    )
    hidden_states, weight, bias = operands(hidden_states, weight, bias)
    require_tensor_cores(weight)
    blocks = list(vocabulary_blocks(weight, _block_rows(tokens.numel(), len(weight))))
    end = vocabulary - first
    blocks = [slice(block.start, min(block.stop, end)) for block in blocks if block.start < end]
    head = _Head(
        tokens=scored.reshape(-1, scored.shape[-1]) - first,
        factor=(softcap or scale) / temperatures.reshape(-1, 1),
        inner=scale / softcap if softcap else None,
        blocks=blocks,
        kept=None if sets is None else _Kept(sets, tokens.flatten(), vocabulary, first, blocks),
        entropy=entropy,
        shard=shard,
    )
    with without_autocast(weight.device):
        log_probs, entropies = _LogProbs.apply(hidden_states.reshape(-1, weight.shape[1]), weight, bias, head)
    return log_probs.view(tokens.shape if others is None else scored.shape), entropies.view(tokens.shape)


def _require(holds: Tensor, message: str) -> None:
    """A GPU checks this by itself, as it does any index, so that the host need not wait for the whole forward pass."""
    if not holds.is_cpu:
        torch._assert_async(holds, message)
    elif not holds:
        raise TimError(message)


def _block_rows(tokens: int, vocabulary: int) -> int:
    rows = min(max(_BLOCK_LOGITS // max(tokens, 1), _MIN_ROWS), vocabulary // _MIN_BLOCKS)
    return max(rows // _TILE_ROWS, 1) * _TILE_ROWS


class _Kept:
    """The members of the sampling sets, divided among the blocks once, so that no block waits for the device."""

    def __init__(self, sets: SamplingSets, tokens: Tensor, vocabulary: int, first: int, blocks: list[slice]) -> None:
        positions, ids, whole = sets.members(tokens, vocabulary)
        self._ids, order = (ids - first).sort()
        self._positions, self._truncated = positions[order], ~whole[:, None]
        edges = torch.searchsorted(self._ids, ids.new_tensor([0, *(block.stop for block in blocks)])).tolist()
        self._members = {block.start: slice(*ends) for block, ends in zip(blocks, pairwise(edges), strict=True)}

    def restrict(self, block: slice, values: Tensor) -> Tensor:
        """A copy of a block's `values`, with -inf outside the sets."""
        members = self._members[block.start]
        places = self._positions[members], self._ids[members] - block.start
        return values.masked_fill(self._truncated, -torch.inf).index_put_(places, values[places])


@dataclass
class _Head:
    """The logits are `factor` times a block's values: the projection, or under a cap tanh(`inner` · that).

    `factor` is applied in the passes that shift the values, since each pass over them costs as much as any other.
    """

    tokens: Tensor
    factor: Tensor
    inner: float | None
    blocks: list[slice]
    kept: _Kept | None
    entropy: bool
    shard: VocabularyShard | None

    def project(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each block, its rows of the weight as a factor, and its values."""
        for block in self.blocks:
            rows = as_factor(weight[block], weight)
            values = matmul32(states, rows.T)
            if bias is not None:
                values += bias[block]
            yield block, rows, values if self.inner is None else values.mul_(self.inner).tanh_()

    def logits_minus(self, values: Tensor, shift: Tensor) -> Tensor:
        """In the place of `values`."""
        return torch.addcmul(-shift, values, self.factor, out=values)

    def locate(self, block: slice) -> tuple[Tensor, Tensor]:
        """For each id that is scored: a column of the block, and whether it is that id's."""
        column = self.tokens - block.start
        clamped = column.clamp(0, block.stop - block.start - 1)
        return clamped, clamped == column


def _over_ranks(
    shard: VocabularyShard, chosen: Tensor, total: Tensor, kept_total: Tensor, entropy: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From each rank's own, in one collective. With w a rank's share of the mass, H = Σ w · (its H - log w)."""
    gathered = shard.gather(torch.cat([chosen, total, kept_total, entropy], 1))
    chosen, totals, kept_totals, entropies = gathered.split([chosen.shape[1], 1, 1, 1], 1)
    log_shares = totals.log_softmax(-1)
    entropy = (log_shares.exp() * (entropies - log_shares)).sum(-1)
    return chosen.sum(-1), totals.logsumexp(-1), kept_totals.logsumexp(-1), entropy


class _LogProbs(torch.autograd.Function):
    """Blocks run over the vocabulary, not the tokens, so that each finishes its rows of the weight's gradient and
    no float32 accumulator of the weight's size is needed."""

    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None, head: _Head
    ) -> tuple[Tensor, Tensor]:
        chosen = torch.zeros_like(head.tokens, dtype=torch.float32)
        # For each token and block: its highest logit; then, after that is subtracted, Σ exp(z), Σ z · exp(z), and the
        # log of Σ exp(z) over the set.
        peaks, masses, moments, kept = [], [], [], []
        for block, _, values in head.project(as_factor(hidden_states, weight), weight, bias):
            column, here = head.locate(block)
            chosen = torch.where(here, values.gather(1, column), chosen)
            peaks.append(values.amax(1, keepdim=True) * head.factor)
            shifted = head.logits_minus(values, peaks[-1])
            if head.kept:
                kept.append(head.kept.restrict(block, shifted).logsumexp(1, keepdim=True))
            terms = shifted.exp() if head.entropy else shifted.exp_()
            masses.append(terms.sum(1, keepdim=True))
            if head.entropy:
                moments.append(terms.mul_(shifted).sum(1, keepdim=True))
        peak, mass = torch.cat(peaks, 1), torch.cat(masses, 1)
        total = (peak + mass.log()).logsumexp(1, keepdim=True)
        kept_total = (peak + torch.cat(kept, 1)).logsumexp(1, keepdim=True) if kept else total
        if head.entropy:
            offset = peak - total
            entropy = -(offset.exp() * (torch.cat(moments, 1) + mass * offset)).sum(1, keepdim=True)
        else:
            entropy = torch.full_like(total, torch.nan)
        if head.shard:
            chosen, total, kept_total, entropy = _over_ranks(head.shard, chosen, total, kept_total, entropy)
        if not head.entropy:
            ctx.mark_non_differentiable(entropy)
        ctx.save_for_backward(hidden_states, weight, bias, total, kept_total, entropy.clone())
        ctx.head = head
        ctx.set_materialize_grads(False)
        return chosen * head.factor - kept_total, entropy

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden_states, weight, bias, total, kept_total, entropy = ctx.saved_tensors
        head: _Head = ctx.head
        grad_hidden = torch.zeros_like(hidden_states, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for gradient_rows in (grad_weight, grad_bias):
            if gradient_rows is not None:
                gradient_rows[head.blocks[-1].stop :] = 0
        slope = head.factor if head.inner is None else head.factor * head.inner
        if grad_log_probs is None:
            grad_log_probs = torch.zeros_like(head.tokens, dtype=torch.float32)
        by_token = grad_log_probs * slope
        by_total = -by_token.sum(1, keepdim=True)
        by_entropy = None if grad_entropy is None else -grad_entropy * slope

        def gradient(block: slice, values: Tensor) -> Tensor:
            """By a block's projection. With p the probabilities and H the entropy, dH/dz = -p · (log p + H)."""
            flattening = None if head.inner is None else 1 - values.square()
            log_probs = head.logits_minus(values, total)
            if head.kept:
                grad = head.kept.restrict(block, log_probs).add_(total - kept_total).exp_().mul_(by_total)
                if by_entropy is not None:
                    grad.addcmul_(log_probs.exp(), log_probs.add_(entropy).mul_(by_entropy))
            elif by_entropy is not None:
                grad = log_probs.exp()
                grad *= torch.addcmul(by_total + by_entropy * entropy, log_probs, by_entropy, out=log_probs)
            else:
                grad = log_probs.exp_().mul_(by_total)
            column, here = head.locate(block)
            grad.scatter_add_(1, column, by_token * here)
            return grad if flattening is None else grad.mul_(flattening)

        with without_autocast(weight.device):
            states = as_factor(hidden_states, weight)
            for block, rows, values in head.project(states, weight, bias):
                grad = gradient(block, values)
                if grad_bias is not None:
                    grad_bias[block] = grad.sum(0)
                grad = as_factor(grad, weight)
                if grad_hidden is not None:
                    add_product(grad_hidden, grad, rows)
                if grad_weight is not None:
                    grad_weight[block] = matmul32(grad.T, states)
        return None if grad_hidden is None else grad_hidden.to(hidden_states.dtype), grad_weight, grad_bias, None
