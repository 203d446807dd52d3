"""The two operations of Gated DeltaNet that cross tokens: the causal convolution and the gated delta rule.

Both take flat token rows and go through a sequence one token at a time, with a float32 state. So it changes no bit
where a sequence is cut, or which other heads and sequences are computed with it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tim_plugin.errors import TimError
from tim_plugin.exact.kernels import backend_operands, needs_gradient, with_stock_gradient

# Under the root of a query's or key's squared length, as in transformers.
_EPSILON = 1e-6
# The backward pass keeps one state for this many tokens.
_ANCHOR_TOKENS = 64


class Segments(NamedTuple):
    """Segment i is the token rows `starts[i]:stops[i]`, which may be none. All four are int64.

    It goes on from the state in row `sources[i]` and leaves its own in row `targets[i]`. A negative source begins a
    sequence, and a negative target keeps nothing. No segment may read or write another's target.
    """

    starts: Tensor
    stops: Tensor
    sources: Tensor
    targets: Tensor

    @classmethod
    def whole(cls, offsets: Tensor) -> "Segments":
        """Describes whole sequences, each from `offsets[i]` to `offsets[i + 1]`."""
        none = torch.full_like(offsets[1:], -1)
        return cls(offsets[:-1], offsets[1:], none, none)

    @classmethod
    def of_step(cls, offsets: Tensor, rows: Tensor, positions: Tensor) -> "Segments":
        """Describes an engine's step: sequence i has the tokens from `offsets[i]` to `offsets[i + 1]`, and the state
        `rows[i]`.

        Padding has a negative row or no tokens. Shapes are static, and nothing waits for the device.
        """
        offsets = offsets.long().clamp(max=len(positions))
        starts = offsets[:-1]
        targets = rows.long().where(offsets[1:] > starts, -1)
        resumes = positions[starts.clamp(max=len(positions) - 1)] > 0
        return cls(starts, offsets[1:], targets.where(resumes, -1), targets)


class States(NamedTuple):
    """One layer's float32 states, with a row for each sequence, and the segments that read and write them in place.

    Tokens in no segment give 0. The operations have gradients only over whole sequences that hold every token.
    """

    segments: Segments
    convolution: Tensor | None = None  # [rows, taps - 1, channels], with any strides
    recurrent: Tensor | None = None  # [rows, heads, key width, value width], where each row is contiguous


def _checked(state: Tensor | None, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """Without a state the kernels get an unused one, so that a trainer runs the very kernel that an engine does."""
    if state is None:
        return x.new_empty((1, *shape), dtype=torch.float32)
    if state.shape[1:] != shape or state.dtype != torch.float32 or state.device != x.device:
        raise TimError(
            f"exact mode needs float32 states shaped {list(shape)} on {x.device}; "
            f"got {state.dtype} ones shaped {list(state.shape[1:])} on {state.device}"
        )
    return state


def _segments(states: States, x: Tensor) -> Segments:
    """Returns them as the backends take them."""
    return Segments(*(part.to(x.device, torch.long).contiguous() for part in states.segments))


def _whole_sequences(states: States, x: Tensor) -> Segments:
    if states.recurrent is not None and bool((states.segments.sources >= 0).any()):
        raise TimError("exact mode has no gradient through a cached recurrent state. Pass whole sequences")
    return _segments(states, x)


def convolve(x: Tensor, weight: Tensor, states: States) -> Tensor:
    """Returns silu(Σⱼ weight[:, j] · x[t - taps + 1 + j]), for x of [tokens, channels] and weight of [channels,
    taps].
    """
    if x.dim() != 2 or weight.dim() != 2 or len(weight) != x.shape[1]:
        raise TimError(f"cannot convolve inputs shaped {list(x.shape)} with weights shaped {list(weight.shape)}")
    channels, taps = weight.shape
    dtype = x.dtype
    history = _checked(states.convolution, (taps - 1, channels), x)

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        kernels, x, weight = backend_operands(x, weight)
        out = torch.zeros_like(x)
        kernels.convolve(x, weight, _segments(states, x), history, out)
        return out.to(dtype)

    def stock(x: Tensor, weight: Tensor) -> Tensor:
        segments = _whole_sequences(states, x)
        tokens = torch.arange(len(x), device=x.device)
        positions = tokens - segments.starts[torch.searchsorted(segments.stops, tokens, right=True)]
        earlier = functional.pad(x.float(), (0, 0, taps - 1, 0))
        total = earlier.new_zeros(())
        for tap in range(taps):
            inside = positions[:, None] >= taps - 1 - tap
            total = total + earlier[tap : tap + len(x)].where(inside, 0) * weight[:, tap]
        return functional.silu(total).to(dtype)

    return with_stock_gradient(kernel, stock, x, weight)


class Heads(NamedTuple):
    """A row of the delta rule's input is `keys` queries, then as many keys, then `values` values."""

    keys: int
    values: int
    key_width: int
    value_width: int

    @property
    def channels(self) -> int:
        return 2 * self.keys * self.key_width + self.values * self.value_width

    def state_shapes(self, taps: int) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of one sequence's convolution state and recurrent state."""
        return (taps - 1, self.channels), self[1:]


def delta_rule(
    heads: Heads, states: States, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor
) -> Tensor:
    """Returns the gated delta rule (Yang et al., arXiv 2412.06464), as [tokens, value heads, value width].

    With q and k scaled to length 1, λ = exp(-exp(a_log) · softplus(a + dt_bias)) and β = sigmoid(b), each token sets
    S ← λ S, then S ← S + β k (v - Sᵀ k)ᵀ, and gives Sᵀ q / √key_width. `a` and `b` are [tokens, value heads].
    """
    inputs = (qkv, a, b, a_log, dt_bias)
    by_token = (len(qkv), heads.values)
    shapes = [tuple(tensor.shape) for tensor in inputs]
    if heads.values % heads.keys or shapes != [(len(qkv), heads.channels), *[by_token] * 2, *[by_token[1:]] * 2]:
        raise TimError(f"the delta rule's inputs, shaped {shapes}, do not fit {heads}")
    return (_DeltaRule.apply if needs_gradient(*inputs) else _delta_rule)(heads, states, *inputs)


def _delta_rule(heads: Heads, states: States, *inputs: Tensor) -> Tensor:
    kernels, *operands = backend_operands(*inputs)
    memory = _checked(states.recurrent, heads[1:], inputs[0])
    if not memory[0].is_contiguous():
        raise TimError(f"each row of the recurrent state must be contiguous; got strides {memory.stride()}")
    out = operands[0].new_zeros((len(inputs[0]), heads.values, heads.value_width))
    kernels.delta_rule(operands, heads, _EPSILON, _segments(states, out), memory, out)
    return out.to(inputs[0].dtype)


def delta_factors(heads: Heads, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> list[Tensor]:
    """Returns q, k, v, log λ and β of each value head, in float32 and in torch's own operations."""
    split = 2 * heads.keys * heads.key_width
    both = qkv[:, :split].float().unflatten(1, (-1, heads.key_width))
    both = both * (both.square().sum(-1, keepdim=True) + _EPSILON).rsqrt()
    q, k = (part.repeat_interleave(heads.values // heads.keys, 1) for part in both.chunk(2, 1))
    v = qkv[:, split:].float().unflatten(1, (heads.values, -1)).contiguous()
    log_decay = -a_log.float().exp() * functional.softplus(a.float() + dt_bias)
    return [q * heads.key_width**-0.5, k, v, log_decay.contiguous(), b.float().sigmoid().contiguous()]


class _DeltaRule(torch.autograd.Function):
    """Keeps no state: the backward pass runs the recurrence again."""

    @staticmethod
    def forward(ctx: Any, heads: Heads, states: States, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.heads = heads
        ctx.states = states
        return _delta_rule(heads, states, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            factors = delta_factors(ctx.heads, *inputs)
        grads = _differentiate(_whole_sequences(ctx.states, grad), grad, *(factor.detach() for factor in factors))
        return None, None, *torch.autograd.grad(factors, inputs, grads)


def _differentiate(
    segments: Segments, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> list[Tensor]:
    """Returns the gradients of `delta_factors`, from three sweeps that hold one state each.

    Let P = λ S be the state before a token's update, r = v - Pᵀ k, u = β r, and S and D the state after it and its
    gradient. Then du = Dᵀ k, dv = β du, dβ = du · r, dq = S grad, and dk = D u - P dv. The first sweep, backward,
    gives du. The second, forward, gives r, dq and P dv. The third, backward again, gives D u.
    """
    kernels, grad = backend_operands(grad.float())
    tokens, heads, width = k.shape
    blocks = -(-tokens // _ANCHOR_TOKENS)
    grad_u = torch.empty_like(v)
    residuals = torch.empty_like(v)
    grad_q = torch.empty_like(q)
    grad_k = torch.empty_like(k)
    recalled = torch.empty_like(k)
    grad_states = k.new_empty(blocks, heads, width, v.shape[2])
    anchors = k.new_zeros(blocks + 1, heads)
    shared = (k, log_decay.exp(), beta, grad, grad_u, grad_states, segments.starts, segments.stops)
    kernels.delta_reverse(shared, q, None, None, _ANCHOR_TOKENS)
    kernels.delta_replay(shared, v, residuals, grad_q, recalled, anchors, _ANCHOR_TOKENS)
    kernels.delta_reverse(shared, q, residuals, grad_k, _ANCHOR_TOKENS)
    grad_k -= recalled
    grad_v = beta[..., None] * grad_u
    # d log λ = ⟨dP, P⟩ is the next token's plus q · dq - v · dv, and 0 where a sequence begins. Rounding errors add up
    # along that sum, so each block of tokens starts it from `anchors`, which hold ⟨dP, P⟩ itself.
    steps = (q * grad_q).sum(-1) - (v * grad_v).sum(-1)
    steps = functional.pad(steps, (0, 0, 0, -tokens % _ANCHOR_TOKENS)).view(blocks, _ANCHOR_TOKENS, heads)
    grad_log_decay = steps.flip(1).cumsum(1).flip(1) + anchors[1:, None]
    return [grad_q, grad_k, grad_v, grad_log_decay.flatten(0, 1)[:tokens], (grad_u * residuals).sum(-1)]
