"""Log-probs and entropy from a float32 head, a block of the vocabulary at a time: the logits never exist whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tim_plugin.align.head import operands
from tim_plugin.align.head_passes import add_at, passes_for
from tim_plugin.align.kept_members import KeptMembers
from tim_plugin.align.products import (
    add_product,
    as_factor,
    factor_dtype,
    matmul32,
    require_tensor_cores,
    vocabulary_blocks,
    without_autocast,
)
from tim_plugin.data.placed_sets import PlacedSets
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
    sets: SamplingSets | PlacedSets | None = None,
    others: Tensor | None = None,
    entropy: bool = True,
    shard: VocabularyShard | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the log-probs of `tokens` and the entropy, each float32, shaped like `tokens` and differentiable.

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
    if others is None:
        scored = tokens[..., None]
    else:
        scored = torch.cat([tokens[..., None], others], -1)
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
    kept = None
    if sets is not None and tokens.numel():
        kept = KeptMembers(PlacedSets.of(sets, tokens.flatten(), vocabulary), first, blocks)
    head = _Head(
        tokens=scored.reshape(-1, scored.shape[-1]).contiguous() - first,
        factor=(softcap or scale) / temperatures.reshape(-1, 1).contiguous(),
        inner=scale / softcap if softcap else None,
        blocks=blocks,
        kept=kept,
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


@dataclass
class _Head:
    """The logits are `factor` times a block's values: the projection, or under a cap tanh(`inner` · that).

    `factor` is applied in the passes that shift the values, since each pass over them costs as much as any other.
    """

    tokens: Tensor
    factor: Tensor
    inner: float | None
    blocks: list[slice]
    kept: KeptMembers | None
    entropy: bool
    shard: VocabularyShard | None

    def project(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each block, its rows of the weight as a factor, and its values."""
        for block in self.blocks:
            rows = as_factor(weight[block], weight)
            values = matmul32(states, rows.T)
            if bias is not None:
                values += bias[block]
            yield block, rows, values if self.inner is None else values.mul_(self.inner).tanh_()


def _over_ranks(
    shard: VocabularyShard, chosen: Tensor, total: Tensor, kept_total: Tensor, entropy: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Combines each rank's own values in one collective.

    With w a rank's share of the mass, H = Σ w · (its H - log w).
    """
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
        # For each block and token: its highest logit; then, after that is subtracted, Σ exp(z) and Σ z · exp(z).
        sums = chosen.new_empty(len(head.blocks), 3 if head.entropy else 2, len(chosen))
        passes = passes_for(hidden_states)
        for index, (block, _, values) in enumerate(head.project(as_factor(hidden_states, weight), weight, bias)):
            if head.kept:
                head.kept.read(block, values)
            passes.add_sums(values, block.start, head.factor, head.tokens, chosen, sums[index])
        peak, mass, *moment = sums.permute(1, 2, 0)
        total = (peak + mass.log()).logsumexp(1, keepdim=True)
        if head.kept:
            kept_total = total.where(head.kept.whole, head.kept.totals(head.factor))
        else:
            kept_total = total
        if head.entropy:
            offset = peak - total
            entropy = -(offset.exp() * (moment[0] + mass * offset)).sum(1, keepdim=True)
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
        if ctx.needs_input_grad[0]:
            grad_hidden = torch.zeros_like(hidden_states, dtype=torch.float32)
        else:
            grad_hidden = None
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
        # With p the probabilities and H the entropy, dH/dz = -p · (log p + H).
        by_entropy = None if grad_entropy is None else (-grad_entropy * slope).contiguous()
        by_probability = by_total.where(head.kept.whole, 0) if head.kept else by_total
        if by_entropy is not None:
            by_probability = by_probability + by_entropy * entropy
        own = (head.tokens[:, :1].contiguous(), by_token[:, :1].contiguous())
        factors = (head.factor, total, by_probability, by_entropy, *own)
        if head.kept:
            by_member = head.kept.gradient(head.factor, kept_total, by_total)
        else:
            by_member = None
        has_others = head.tokens.shape[1] > 1
        passes = passes_for(hidden_states)

        def gradient(block: slice, values: Tensor) -> Tensor:
            """Returns the gradient with respect to a block's projection.

            It stays in float32 until nothing more is added to it.
            """
            if not (head.kept or has_others or head.inner is not None or grad_bias is not None):
                return passes.gradient(values, block.start, *factors, factor_dtype(weight))
            flattening = None if head.inner is None else 1 - values.square()
            grad = passes.gradient(values, block.start, *factors, torch.float32)
            if head.kept and by_member is not None:
                head.kept.add(block, grad, by_member)
            if has_others:
                add_at(grad, block.start, head.tokens[:, 1:], by_token[:, 1:])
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
