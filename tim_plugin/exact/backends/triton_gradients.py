# mypy: disable-error-code="no-untyped-def"
"""The CUDA kernels of the backward pass. No log-prob depends on them, so their tiles may cross sequences.

With P the softmax of attention's scores S, and G the output's gradient:
dV = Pᵀ G, dS = P · (G Vᵀ - Σ G · out), dQ = dS K and dK = dSᵀ Q.
"""

import triton
import triton.language as tl

from tim_plugin.exact.backends.triton_kernels import capped


@triton.jit
def outer(left, right, out, offsets, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """out[g] = left[rows of group g]ᵀ @ right[those rows]."""
    group = tl.program_id(2).to(tl.int64)
    features = (tl.program_id(1) * N + tl.arange(0, N))[:, None]
    depth = (tl.program_id(0) * K + tl.arange(0, K))[None, :]
    end = tl.load(offsets + group + 1)
    total = tl.zeros((N, K), tl.float32)
    for first in range(tl.load(offsets + group), end, M):
        rows = first + tl.arange(0, M).to(tl.int64)
        columns = tl.load(left + rows[None, :] * n + features, (rows[None, :] < end) & (features < n), 0.0)
        inputs = tl.load(right + rows[:, None] * k + depth, (rows[:, None] < end) & (depth < k), 0.0)
        total = tl.dot(columns, inputs, total, input_precision="ieee")
    tl.store(out + (group * n + features) * k + depth, total, (features < n) & (depth < k))


@triton.jit(do_not_specialize=["count"])
def norm_gradient(
    x, weight, grad, grad_x, grad_weights, count, width, eps,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With u the normalised row and g = G · weight: dx = (g - u · mean(g · u) - mean(g)) / deviation.

    RMSNorm has no mean(g). `grad_weights` gets a row of Σ G · u from each program.
    """
    columns = tl.arange(0, BLOCK)[None, :]
    scales = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS).to(tl.int64))[:, None]
        inside = (rows < count) & (columns < width)
        values = tl.load(x + rows * width + columns, inside, 0.0).to(tl.float32)
        upstream = tl.load(grad + rows * width + columns, inside, 0.0).to(tl.float32)
        slopes = upstream * scales
        if CENTRED:
            values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
            slopes -= tl.sum(slopes, 1, keep_dims=True) / width
        inverse = 1 / tl.sqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
        units = tl.where(inside, values * inverse, 0.0)
        total += upstream * units
        along = tl.sum(slopes * units, 1, keep_dims=True) / width
        tl.store(grad_x + rows * width + columns, (slopes - units * along) * inverse, inside)
    tl.store(grad_weights + tl.program_id(0) * width + columns, tl.sum(total, 0, keep_dims=True), columns < width)


@triton.jit
def _rows(values, rows, used, WIDTH: tl.constexpr, D: tl.constexpr):
    d = tl.arange(0, D)[None, :]
    return tl.load(values + rows[:, None] * WIDTH + d, used[:, None] & (d < WIDTH), 0.0)


@triton.jit
def _store_rows(values, rows, used, tile, WIDTH: tl.constexpr, D: tl.constexpr):
    d = tl.arange(0, D)[None, :]
    tl.store(values + rows[:, None] * WIDTH + d, tile, used[:, None] & (d < WIDTH))


@triton.jit
def _lanes(
    first, end, start, stop,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """The queries from `first`, times the heads that share this program's key: rows, which exist, and their spans."""
    lane = tl.arange(0, QUERIES * HEADS).to(tl.int64)
    token, head = first + lane // HEADS, lane % HEADS
    real = (token < end) & (head < GROUP)
    row = (token * KV_HEADS + tl.program_id(1)) * GROUP + head
    return row, real, tl.load(start + token, real, 0).to(tl.int32), tl.load(stop + token, real, 0).to(tl.int32)


@triton.jit(do_not_specialize=["count"])
def queries(
    q, k, v, grad, log_mass, means, slots, start, stop, out, grad_q, count, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr, V_D: tl.constexpr,
):  # fmt: skip
    """dQ. It leaves Σ G · out in `means`, for `keys`."""
    row, real, low, high = _lanes(tl.program_id(0) * QUERIES, count, start, stop, KV_HEADS, GROUP, QUERIES, HEADS)
    sees = low < high
    query, upstream = _rows(q, row, sees, WIDTH, D), _rows(grad, row, sees, V_WIDTH, V_D)
    mean = tl.sum(upstream.to(tl.float32) * _rows(out, row, sees, V_WIDTH, V_D).to(tl.float32), 1)
    tl.store(means + row, mean, real)
    shift = tl.load(log_mass + row, sees, 0.0)
    end = tl.max(tl.where(sees, high, 0), 0)
    total = tl.zeros((QUERIES * HEADS, D), tl.float32)
    for tile in range(tl.min(tl.where(sees, low, end), 0), end, KEYS):
        key = tile + tl.arange(0, KEYS)
        place = tl.load(slots + key, key < end, 0) * KV_HEADS + tl.program_id(1)
        keys, values = _rows(k, place, key < end, WIDTH, D), _rows(v, place, key < end, V_WIDTH, V_D)
        scores = capped(tl.dot(query, tl.trans(keys), input_precision="ieee") * scale, cap)
        seen = (key[None, :] >= low[:, None]) & (key[None, :] < high[:, None])
        weights = tl.exp(tl.where(seen, scores - shift[:, None], float("-inf")))
        slopes = weights * (tl.dot(upstream, tl.trans(values), input_precision="ieee") - mean[:, None])
        if cap is not None:
            slopes *= 1 - scores * scores / (cap * cap)
        total = tl.dot(slopes.to(keys.dtype), keys, total, input_precision="ieee")
    _store_rows(grad_q, row, real, total * scale, WIDTH, D)


@triton.jit(do_not_specialize=["count"])
def keys(
    q, k, v, grad, log_mass, means, slots, start, stop, first_reader, reader_end, grad_k, grad_v, count, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr, V_D: tl.constexpr,
):  # fmt: skip
    """dK and dV, with a row for each of `slots`."""
    tile = tl.program_id(0) * KEYS
    key = tile + tl.arange(0, KEYS)
    used = key < count
    place = tl.load(slots + key, used, 0) * KV_HEADS + tl.program_id(1)
    own, values = _rows(k, place, used, WIDTH, D), _rows(v, place, used, V_WIDTH, V_D)
    for_keys, for_values = tl.zeros((KEYS, D), tl.float32), tl.zeros((KEYS, V_D), tl.float32)
    end = tl.load(reader_end + tl.minimum(tile + KEYS, count) - 1)
    for first in range(tl.load(first_reader + tile), end, QUERIES):
        row, _, low, high = _lanes(first, end, start, stop, KV_HEADS, GROUP, QUERIES, HEADS)
        sees = low < high
        query, upstream = _rows(q, row, sees, WIDTH, D), _rows(grad, row, sees, V_WIDTH, V_D)
        shift, mean = tl.load(log_mass + row, sees, 0.0), tl.load(means + row, sees, 0.0)
        scores = capped(tl.dot(own, tl.trans(query), input_precision="ieee") * scale, cap)
        seen = (key[:, None] >= low[None, :]) & (key[:, None] < high[None, :])
        weights = tl.exp(tl.where(seen, scores - shift[None, :], float("-inf")))
        for_values = tl.dot(weights.to(upstream.dtype), upstream, for_values, input_precision="ieee")
        slopes = weights * (tl.dot(values, tl.trans(upstream), input_precision="ieee") - mean[None, :])
        if cap is not None:
            slopes *= 1 - scores * scores / (cap * cap)
        for_keys = tl.dot(slopes.to(query.dtype), query, for_keys, input_precision="ieee")
    rows = key.to(tl.int64) * KV_HEADS + tl.program_id(1)
    _store_rows(grad_k, rows, used, for_keys * scale, WIDTH, D)
    _store_rows(grad_v, rows, used, for_values, V_WIDTH, V_D)
