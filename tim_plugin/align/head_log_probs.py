"""Log-probs and entropy from a float32 head, a block of the vocabulary at a time: the logits never exist whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tim_plugin.align.head import matmul32, operands, vocabulary_blocks
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.errors import TimError

# A block holds at most this many logits, and this share of the vocabulary.
_BLOCK_LOGITS = 2**26
_MIN_BLOCKS = 32


def head_log_probs(
    hidden_states: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    sets: SamplingSets | None = None,
    others: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probs of `tokens` and the entropy, each float32, shaped like `tokens` and differentiable.

    The logits are softcap(scale · (hidden_states @ weightᵀ + bias)) / temperature, which is a number or one for
    each token. `sets`, one for each token in flattened order, restrict the log-probs but not the entropy.
    With `others`, [..., k] more ids for each token, the log-probs are [..., 1 + k], the token's own first.
    """
    if hidden_states.shape[:-1] != tokens.shape:
        raise TimError(f"hidden states shaped {list(hidden_states.shape)} do not match tokens {list(tokens.shape)}")
    temperatures = torch.as_tensor(temperature, dtype=torch.float32, device=tokens.device).expand(tokens.shape)
    scored = tokens[..., None] if others is None else torch.cat([tokens[..., None], others], -1)
    if ((scored < 0) | (scored >= len(weight)) | ~(temperatures[..., None] > 0)).any():
        raise TimError(f"expected token ids from 0 to {len(weight) - 1} and a temperature above 0")
    hidden_states, weight, bias = operands(hidden_states, weight, bias)
    members = None if sets is None else sets.members(tokens.flatten(), len(weight))
    head = _Head(scored.reshape(-1, scored.shape[-1]), temperatures.reshape(-1, 1), scale, softcap, members)
    with torch.autocast(weight.device.type, enabled=False):
        log_probs, entropy = _LogProbs.apply(hidden_states.reshape(-1, weight.shape[1]), weight, bias, head)
    return log_probs.view(tokens.shape if others is None else scored.shape), entropy.view(tokens.shape)


@dataclass
class _Head:
    tokens: Tensor
    temperature: Tensor
    scale: float
    softcap: float | None
    members: tuple[Tensor, Tensor, Tensor] | None

    def blocks(self, hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        rows = min(_BLOCK_LOGITS // max(len(hidden_states), 1), len(weight) // _MIN_BLOCKS)
        for block in vocabulary_blocks(weight, max(rows // 64 * 64, 64)):
            logits = matmul32(hidden_states, weight[block].T)
            if bias is not None:
                logits += bias[block]
            if self.softcap:
                yield block, logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
            else:
                yield block, logits.mul_(self.scale / self.temperature)

    def slope(self, logits: Tensor) -> Tensor:
        """The derivative of the final logits by the projection's."""
        slope = self.scale / self.temperature
        return slope * (1 - (logits * self.temperature / self.softcap).square_()) if self.softcap else slope

    def restrict(self, block: slice, logits: Tensor) -> Tensor:
        if self.members is None:
            return logits
        positions, ids, whole = self.members
        inside = (ids >= block.start) & (ids < block.stop)
        outside = (~whole)[:, None].repeat(1, logits.shape[1])
        outside[positions[inside], ids[inside] - block.start] = False
        return logits.masked_fill(outside, -torch.inf)

    def locate(self, block: slice) -> tuple[Tensor, Tensor]:
        """For each id that is scored: a column of the block, and whether it is that id's."""
        column = self.tokens - block.start
        clamped = column.clamp(0, block.stop - block.start - 1)
        return clamped, clamped == column


class _LogProbs(torch.autograd.Function):
    """Blocks run over the vocabulary, not the tokens, so that each finishes its rows of the weight's gradient and
    no float32 accumulator of the weight's size is needed."""

    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None, head: _Head
    ) -> tuple[Tensor, Tensor]:
        chosen = torch.zeros_like(head.tokens, dtype=torch.float32)
        totals, means, kept_totals = [], [], []
        for block, logits in head.blocks(hidden_states, weight, bias):
            column, here = head.locate(block)
            chosen = torch.where(here, logits.gather(1, column), chosen)
            peak = logits.amax(1, keepdim=True)
            masses = (logits - peak).exp_()
            mass = masses.sum(1, keepdim=True)
            totals.append(peak + mass.log())
            means.append(masses.mul_(logits).sum(1, keepdim=True) / mass)
            kept_totals.append(head.restrict(block, logits).logsumexp(1, keepdim=True) if head.members else totals[-1])
        total = torch.cat(totals, 1).logsumexp(1, keepdim=True)
        mean = (torch.cat(totals, 1).softmax(1) * torch.cat(means, 1)).sum(1, keepdim=True)
        kept_total = torch.cat(kept_totals, 1).logsumexp(1, keepdim=True)
        ctx.save_for_backward(hidden_states, weight, bias, total, mean, kept_total)
        ctx.head = head
        ctx.set_materialize_grads(False)
        return chosen - kept_total, total - mean

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden_states, weight, bias, total, mean, kept_total = ctx.saved_tensors
        head: _Head = ctx.head
        grad_hidden = torch.zeros_like(hidden_states, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        if grad_log_probs is None:
            grad_log_probs = torch.zeros_like(head.tokens, dtype=torch.float32)
        grad_total = -grad_log_probs.sum(1, keepdim=True)
        with torch.autocast(weight.device.type, enabled=False):
            for block, logits in head.blocks(hidden_states, weight, bias):
                column, here = head.locate(block)
                grad = (head.restrict(block, logits) - kept_total).exp_().mul_(grad_total)
                grad.scatter_add_(1, column, grad_log_probs * here)
                if grad_entropy is not None:
                    grad -= (logits - total).exp_().mul_(logits - mean).mul_(grad_entropy)
                grad *= head.slope(logits)
                grad_hidden += matmul32(grad, weight[block])
                if grad_weight is not None:
                    grad_weight[block] = matmul32(grad.T, hidden_states)
                if grad_bias is not None:
                    grad_bias[block] = grad.sum(0)
        return grad_hidden.to(hidden_states.dtype), grad_weight, grad_bias, None
