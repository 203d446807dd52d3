# mypy: disable-error-code="no-untyped-def"
"""Gated DeltaNet's CUDA kernels, whose maths is in `recurrence`. A program goes through one segment in order.

Nothing is specialised on the states, so a trainer's unused one and an engine's pages get the same binary.
"""

import triton
import triton.language as tl

from tim_plugin.exact.backends.triton_kernels import softplus


@triton.jit
def _inputs(x, history, tokens, start, stop, resumes, channel, channels, tap_stride, TAPS: tl.constexpr):
    """x at `tokens`, which are the history's where they lie before the segment."""
    inside = channel < channels
    fresh = tl.load(x + tokens * channels + channel, inside & (tokens >= start) & (tokens < stop), 0.0)
    kept = tl.load(history + (tokens - start + TAPS - 1) * tap_stride, inside & (tokens < start) & resumes, 0.0)
    return tl.where(tokens < start, kept, fresh.to(tl.float32))


@triton.jit(do_not_specialize=["states", "row_stride", "tap_stride", "channel_stride"])
def convolve(
    x, weight, out, starts, stops, sources, targets, states, row_stride, tap_stride, channel_stride, channels,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    segment = tl.program_id(0)
    start = tl.load(starts + segment)
    stop = tl.load(stops + segment)
    source = tl.load(sources + segment)
    target = tl.load(targets + segment)
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    lane = tl.arange(0, TOKENS)[:, None]
    history = states + source * row_stride + channel * channel_stride
    for first in range(start, stop, TOKENS):
        tokens = first + lane.to(tl.int64)
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = tokens - (TAPS - 1 - tap)
            values = _inputs(x, history, earlier, start, stop, source >= 0, channel, channels, tap_stride, TAPS)
            total += values * tl.load(weight + channel * TAPS + tap, channel < channels, 0.0).to(tl.float32)
        tl.store(out + tokens * channels + channel, total * tl.sigmoid(total), (tokens < stop) & (channel < channels))
    if target >= 0:
        last = _inputs(
            x, history, stop - (TAPS - 1) + lane, start, stop, source >= 0, channel, channels, tap_stride, TAPS
        )
        tl.debug_barrier()  # the target may be the source
        places = target * row_stride + lane * tap_stride + channel * channel_stride
        tl.store(states + places, last, (lane < TAPS - 1) & (channel < channels))


@triton.jit
def _unit(vector, d, eps, WIDTH: tl.constexpr):
    values = tl.load(vector + d, d < WIDTH, 0.0).to(tl.float32)
    return values / tl.sqrt(tl.sum(values * values, 0) + eps)


@triton.jit(do_not_specialize=["states", "row_stride"])
def delta_rule(
    qkv, a, b, a_log, dt_bias, out, starts, stops, sources, targets, states, row_stride, eps, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program holds BLOCK of the state's columns, which do not depend on one another."""
    segment = tl.program_id(0)
    head = tl.program_id(1)
    start = tl.load(starts + segment)
    stop = tl.load(stops + segment)
    source = tl.load(sources + segment)
    target = tl.load(targets + segment)
    d = tl.arange(0, D)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    places = (head * WIDTH + d[:, None]) * V_WIDTH + column[None, :]
    inside = (d[:, None] < WIDTH) & (column[None, :] < V_WIDTH)
    state = tl.load(states + source * row_stride + places, inside & (source >= 0), 0.0)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    bias = tl.load(dt_bias + head).to(tl.float32)
    shared = head // (HEADS // KEY_HEADS)
    for token in range(start, stop):
        row = qkv + token * (2 * KEY_HEADS * WIDTH + HEADS * V_WIDTH)
        q = _unit(row + shared * WIDTH, d, eps, WIDTH)
        k = _unit(row + (KEY_HEADS + shared) * WIDTH, d, eps, WIDTH)
        v = tl.load(row + 2 * KEY_HEADS * WIDTH + head * V_WIDTH + column, column < V_WIDTH, 0.0).to(tl.float32)
        place = token * HEADS + head
        state *= tl.exp(-rate * softplus(tl.load(a + place).to(tl.float32) + bias))
        update = (v - tl.sum(state * k[:, None], 0)) * tl.sigmoid(tl.load(b + place).to(tl.float32))
        state += k[:, None] * update[None, :]
        tl.store(out + place * V_WIDTH + column, tl.sum(state * q[:, None], 0) * scale, column < V_WIDTH)
    tl.store(states + target * row_stride + places, state, inside & (target >= 0))


@triton.jit
def _vector(rows, row, WIDTH: tl.constexpr, D: tl.constexpr):
    return tl.load(rows + row * WIDTH + tl.arange(0, D), tl.arange(0, D) < WIDTH, 0.0)


@triton.jit
def _store_vector(rows, row, values, WIDTH: tl.constexpr, D: tl.constexpr):
    tl.store(rows + row * WIDTH + tl.arange(0, D), values, tl.arange(0, D) < WIDTH)


@triton.jit
def _square(row, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr, V_D: tl.constexpr):
    """The places of one state's elements, and which of them exist."""
    d = tl.arange(0, D)[:, None]
    column = tl.arange(0, V_D)[None, :]
    return (row * WIDTH + d) * V_WIDTH + column, (d < WIDTH) & (column < V_WIDTH)


@triton.jit
def delta_reverse(
    k, decay, beta, grad, grad_u, grad_states, starts, stops, q, residuals, grad_k, period,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr, V_D: tl.constexpr,
):  # fmt: skip
    """Without `residuals` it gives du, and dP at each `period`-th token. With them it gives D u in `grad_k`."""
    head = tl.program_id(1)
    stop = tl.load(stops + tl.program_id(0))
    state = tl.zeros((D, V_D), tl.float32)
    for step in range(0, stop - tl.load(starts + tl.program_id(0))):
        token = stop - 1 - step
        row = token * HEADS + head
        key = _vector(k, row, WIDTH, D)
        strength = tl.load(beta + row)
        state += _vector(q, row, WIDTH, D)[:, None] * _vector(grad, row, V_WIDTH, V_D)[None, :]
        slope = tl.sum(state * key[:, None], 0)
        if residuals is not None:
            written = tl.sum(state * _vector(residuals, row, V_WIDTH, V_D)[None, :], 1) * strength
            _store_vector(grad_k, row, written, WIDTH, D)
        state -= key[:, None] * (slope * strength)[None, :]
        if residuals is None:
            _store_vector(grad_u, row, slope, V_WIDTH, V_D)
            if token % period == 0:
                places, inside = _square(token // period * HEADS + head, WIDTH, V_WIDTH, D, V_D)
                tl.store(grad_states + places, state, inside)
        state *= tl.load(decay + row)


@triton.jit
def delta_replay(
    k, decay, beta, grad, grad_u, grad_states, starts, stops, v, residuals, grad_q, grad_k, anchors, period,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr, V_D: tl.constexpr,
):  # fmt: skip
    """It gives r, dq, P dv in `grad_k`, and ⟨dP, P⟩ at each `period`-th token."""
    head = tl.program_id(1)
    state = tl.zeros((D, V_D), tl.float32)
    for token in range(tl.load(starts + tl.program_id(0)), tl.load(stops + tl.program_id(0))):
        row = token * HEADS + head
        key = _vector(k, row, WIDTH, D)
        strength = tl.load(beta + row)
        state *= tl.load(decay + row)
        if token % period == 0:
            anchor = token // period * HEADS + head
            places, inside = _square(anchor, WIDTH, V_WIDTH, D, V_D)
            tl.store(anchors + anchor, tl.sum(tl.sum(state * tl.load(grad_states + places, inside, 0.0), 1), 0))
        residual = _vector(v, row, V_WIDTH, V_D) - tl.sum(state * key[:, None], 0)
        _store_vector(residuals, row, residual, V_WIDTH, V_D)
        recalled = tl.sum(state * _vector(grad_u, row, V_WIDTH, V_D)[None, :], 1) * strength
        _store_vector(grad_k, row, recalled, WIDTH, D)
        state += key[:, None] * (residual * strength)[None, :]
        _store_vector(grad_q, row, tl.sum(state * _vector(grad, row, V_WIDTH, V_D)[None, :], 1), WIDTH, D)
