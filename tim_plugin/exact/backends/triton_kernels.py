# mypy: disable-error-code="no-untyped-def"
"""The CUDA kernels. The order of each sum follows the model and never the batch, and nothing is autotuned.

Triton compiles another variant for an integer that is 1 or a multiple of 16, so the batch's sizes are exempted.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m"])
def matmul(
    x, w, bias, out, offsets, m, n, k, groups,
    TRANSPOSED: tl.constexpr, GROUPS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    # Programs that run together take a band of 8 row tiles, so that what they read stays in the cache.
    column_tiles = tl.cdiv(n, N)
    band = tl.program_id(0) // (8 * column_tiles) * 8
    height = tl.minimum(tl.num_programs(0) // column_tiles - band, 8)
    place = tl.program_id(0) - band * column_tiles
    tile = (band + place % height).to(tl.int64)
    first, end = tile * M, m.to(tl.int64)
    if offsets is not None:  # the grid has a spare tile for each group, and each program finds its own
        index = tl.arange(0, GROUPS)
        firsts = tl.load(offsets + index, index < groups, 0)
        ends = tl.load(offsets + index + 1, index < groups, 0)
        tiles = (ends - firsts + M - 1) // M
        before = tl.cumsum(tiles, 0) - tiles
        mine = (before <= tile) & (tile < before + tiles)
        first = tl.sum(tl.where(mine, firsts + (tile - before) * M, 0), 0)
        end = tl.sum(tl.where(mine, ends, 0), 0)
        group = tl.sum(tl.where(mine, index, 0), 0).to(tl.int64)
        w += group * n * k
        if bias is not None:
            bias += group * n
    if first < end:
        rows = (first + tl.arange(0, M))[:, None]
        columns = ((place // height).to(tl.int64) * N + tl.arange(0, N))[None, :]
        depth = tl.arange(0, K)
        inputs = x + rows * k
        weights = w + (columns if TRANSPOSED else columns * k)
        total = tl.zeros((M, N), tl.float32)
        for step in range(0, k, K):
            at = step + depth
            left = tl.load(inputs + at[None, :], (rows < end) & (at[None, :] < k), 0.0)
            down = at[:, None].to(tl.int64) * n if TRANSPOSED else at[:, None]
            right = tl.load(weights + down, (columns < n) & (at[:, None] < k), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)
        tl.store(out + rows * n + columns, total, (rows < end) & (columns < n))


@triton.jit
def capped(scores, cap):
    """cap · tanh(scores / cap). Near 0, where the exponential's form cancels, tanh is its series."""
    if cap is not None:
        x = scores / cap
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        scores = cap * tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)
    return scores


@triton.jit
def attention(
    q, k, v, sinks, out, log_mass, slots, origin, start, stop, leaders, count, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr, V_D: tl.constexpr,
):  # fmt: skip
    """A tile is up to QUERIES queries of one sequence, times the heads that share a key.

    Key tiles are counted from the sequence's origin, and one that a query cannot see leaves its sums as they were.
    """
    shared = tl.program_id(0)
    tiles = tl.load(count).to(tl.int32)
    for index in range(tl.program_id(1), tiles, tl.num_programs(1)):
        last_first = leaders + (tiles - 1 - index)  # a sequence's later tiles take longer
        leader = tl.load(last_first)
        base = tl.load(origin + leader)
        lane = tl.arange(0, QUERIES * HEADS)
        token = leader + lane // HEADS
        head = lane % HEADS
        real = (token < tl.load(last_first + 1)) & (head < GROUP)
        low = tl.load(start + token, real, 0).to(tl.int32)
        high = tl.load(stop + token, real, 0).to(tl.int32)
        row = ((token * KV_HEADS + shared) * GROUP + head)[:, None]
        d, v_d = tl.arange(0, D), tl.arange(0, V_D)[None, :]
        query = tl.load(q + row * WIDTH + d[None, :], real[:, None] & (d[None, :] < WIDTH), 0.0)

        end = tl.max(high, 0)
        first = tl.min(tl.where(low < high, low, end), 0)
        peak = tl.full((QUERIES * HEADS,), float("-inf"), tl.float32)
        mass = tl.zeros((QUERIES * HEADS,), tl.float32)
        if sinks is not None:  # one more score, which has no value
            peak = tl.load(sinks + shared * GROUP + head, head < GROUP, 0.0)
            mass = tl.where(peak == float("-inf"), 0.0, 1.0)
        total = tl.zeros((QUERIES * HEADS, V_D), tl.float32)
        for tile in range((base + tl.maximum(first - base, 0) // KEYS * KEYS).to(tl.int32), end, KEYS):
            key = tile + tl.arange(0, KEYS)
            used = (key >= first) & (key < end)
            place = tl.load(slots + key, used, 0) * KV_HEADS + shared
            keys = tl.load(k + place[None, :] * WIDTH + d[:, None], used[None, :] & (d[:, None] < WIDTH), 0.0)
            scores = capped(tl.dot(query, keys, input_precision="ieee") * scale, cap)
            scores = tl.where((key[None, :] >= low[:, None]) & (key[None, :] < high[:, None]), scores, float("-inf"))
            highest = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(highest == float("-inf"), 0.0, highest)
            weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
            values = tl.load(v + place[:, None] * V_WIDTH + v_d, used[:, None] & (v_d < V_WIDTH), 0.0)
            total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
            mass, peak = mass * decay + tl.sum(weights, 1), highest
        mass = tl.where(mass == 0, 1.0, mass)
        total /= mass[:, None]
        # For the backward pass. It is always stored, so that training runs the very kernel that the rollout does.
        tl.store(log_mass + row, (peak + tl.log(mass))[:, None], real[:, None])
        tl.store(out + row * V_WIDTH + v_d, total, real[:, None] & (v_d < V_WIDTH))


@triton.jit
def _block(row, at, width, other, BLOCK: tl.constexpr):
    columns = at + tl.arange(0, BLOCK)
    return tl.load(row + columns, columns < width, other).to(tl.float32), columns


@triton.jit
def _sum(row, width, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, width, BLOCK):
        total += _block(row, at, width, 0.0, BLOCK)[0]
    return tl.sum(total, 0)


@triton.jit
def row_sum(x, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    tl.store(out + row, _sum(x + row * width, width, BLOCK))


@triton.jit
def norm(x, weight, bias, out, width, eps, CENTRED: tl.constexpr, BLOCK: tl.constexpr):
    offset = tl.program_id(0).to(tl.int64) * width
    mean = _sum(x + offset, width, BLOCK) / width if CENTRED else 0.0
    squares = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, width, BLOCK):
        values, columns = _block(x + offset, at, width, 0.0, BLOCK)
        squares += tl.where(columns < width, (values - mean) * (values - mean), 0.0)
    scale = 1 / tl.sqrt(tl.sum(squares, 0) / width + eps)
    for at in range(0, width, BLOCK):
        values, columns = _block(x + offset, at, width, 0.0, BLOCK)
        values = (values - mean) * scale
        if weight is not None:
            values *= _block(weight, at, width, 0.0, BLOCK)[0]
        if bias is not None:
            values += _block(bias, at, width, 0.0, BLOCK)[0]
        tl.store(out + offset + columns, values, columns < width)


@triton.jit
def softmax(x, out, width, LOG: tl.constexpr, BLOCK: tl.constexpr):
    offset = tl.program_id(0).to(tl.int64) * width
    peaks, masses = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for at in range(0, width, BLOCK):
        peaks = tl.maximum(peaks, _block(x + offset, at, width, float("-inf"), BLOCK)[0])
    peak = tl.max(peaks, 0)
    for at in range(0, width, BLOCK):
        masses += tl.exp(_block(x + offset, at, width, float("-inf"), BLOCK)[0] - peak)
    mass = tl.sum(masses, 0)
    for at in range(0, width, BLOCK):
        values, columns = _block(x + offset, at, width, float("-inf"), BLOCK)
        values = values - peak - tl.log(mass) if LOG else tl.exp(values - peak) / mass
        tl.store(out + offset + columns, values, columns < width)


@triton.jit
def softplus(x):
    """For a small exp(-|x|), adding 1 would round it away, so the logarithm is its series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-1 / 2 + small * (1 / 3 + small * (-1 / 4 + small / 5))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.04, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["runs"])
def pointwise(x, out, runs, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    """FUNCTION is a place in `kernels.POINTWISE`: silu, sigmoid, gelu_tanh, gelu or softplus."""
    size = runs.to(tl.int64) * 16
    values, places = _block(x, tl.program_id(0).to(tl.int64) * BLOCK, size, 0.0, BLOCK)
    if FUNCTION == 0:
        values *= tl.sigmoid(values)
    elif FUNCTION == 1:
        values = tl.sigmoid(values)
    elif FUNCTION == 2:
        values *= tl.sigmoid(1.59576912 * values * (1 + 0.044715 * values * values))
    elif FUNCTION == 3:
        values *= 0.5 * (1 + tl.erf(0.70710678 * values))
    else:
        values = softplus(values)
    tl.store(out + places, values, places < size)
