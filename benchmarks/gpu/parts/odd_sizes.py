"""What every backend's kernels must do: match float64, with gradients, and give a row the same bits in any batch."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.accuracy import errors, randoms
from benchmarks.gpu.sheet import Sheet
from tim_plugin.exact import kernels
from tim_plugin.exact.recurrence import Heads, Segments, States, convolve, delta_rule
from tim_plugin.exact.spans import Spans, spans_from_mask

Function = Callable[..., Tensor]
# What float32 sums of a few hundred terms reach. A GPU's exponential is approximate; tf32 would give 3e-4.
_FLOAT32 = {"cpu": 2e-6, "cuda": 1e-5}


def assert_matches_float64(ours: Function, reference: Function, inputs: Sequence[Tensor]) -> None:
    eps, floor = torch.finfo(inputs[0].dtype).eps, _FLOAT32[inputs[0].device.type]
    value, gradient = errors(ours, reference, inputs)
    assert value <= max(eps, floor) and gradient <= max(2 * eps, floor), (value, gradient, [x.shape for x in inputs])


def assert_rows_stand_alone(function: Function, x: Tensor) -> None:
    whole = function(x)
    for rows in (slice(0, 1), slice(len(x) - 1, None), slice(3, 20), slice(1, None)):
        assert torch.equal(function(x[rows]), whole[rows])


def check_linear(dtype: torch.dtype, device: str) -> None:
    for m, n, k in ((37, 101, 67), (200, 49, 128), (21, 3, 1)):
        x, weight, bias = randoms(dtype, device, (m, k), (n, k), (n,))
        for layout in (weight, weight.T.contiguous().T):
            assert_matches_float64(kernels.linear, functional.linear, [x, layout, bias])
            assert_rows_stand_alone(lambda x, layout=layout: kernels.linear(x, layout), x)
        wide = kernels.linear(x, weight, dtype=torch.float32)
        torch.testing.assert_close(wide.double(), x.double() @ weight.double().T, rtol=1e-5, atol=10 * _FLOAT32[device])


def check_grouped_linear(dtype: torch.dtype, device: str) -> None:
    bounds = list(accumulate([0, 0, 70, 1, 0, 17, 0]))
    x, weight, bias = randoms(dtype, device, (bounds[-1], 35), (6, 50, 35), (6, 50))

    def grouped(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, bounds: list[int] = bounds) -> Tensor:
        return kernels.linear(x, weight, bias, offsets=torch.tensor(bounds, device=device))

    def reference(x: Tensor, weight: Tensor, bias: Tensor = bias * 0) -> Tensor:
        groups = enumerate(pairwise(bounds))
        return torch.cat([x[first:end] @ weight[group].T + bias[group] for group, (first, end) in groups])

    for parameters in ([weight], [weight.mT.contiguous().mT, bias]):
        assert_matches_float64(grouped, reference, [x, *parameters])
        whole = grouped(x, *parameters)
        assert torch.equal(grouped(x[69:72], *parameters, bounds=[0, 0, 1, 2, 2, 3, 3]), whole[69:72])
        later_experts = [parameter[2:] for parameter in parameters]
        assert torch.equal(grouped(x, *later_experts, bounds=bounds[2:])[70:], whole[70:])


def check_attention(
    dtype: torch.dtype, device: str, cases: Sequence[tuple[int, int, int]] = ((0, 20, 20), (9, 64, 64), (70, 24, 8))
) -> None:
    """Each case is a window, or 0 for none, and the widths of the keys and the values."""
    lengths = [150, 1, 7, 5]
    origin = torch.tensor([0, *accumulate(lengths)][:-1]).repeat_interleave(torch.tensor(lengths)).to(device)
    stop = torch.arange(1, len(origin) + 1, device=device)
    slots = torch.randperm(len(stop), generator=torch.Generator().manual_seed(0)).to(device)
    for window, width, v_width in cases:
        start = origin.maximum(stop - window) if window else origin
        q, k, v = randoms(dtype, device, (len(stop), 6, width), (len(stop), 2, width), (len(stop), 2, v_width))

        def ours(
            q: Tensor, k: Tensor, v: Tensor, rows: slice | list[int] = slice(None), start: Tensor = start
        ) -> Tensor:
            return kernels.attention(q[rows], k, v, Spans(slots, origin[rows], start[rows], stop[rows]), 0.2)

        def reference(q: Tensor, k: Tensor, v: Tensor, start: Tensor = start) -> Tensor:
            k, v = (each[slots].repeat_interleave(3, 1) for each in (k, v))
            hidden = (stop - 1 < start[:, None]) | (stop > stop[:, None])
            weights = (torch.einsum("qhd,khd->hqk", q, k) * 0.2).masked_fill(hidden, -torch.inf).softmax(-1)
            return torch.einsum("hqk,khd->qhd", weights, v)

        assert_matches_float64(ours, reference, [q, k, v])
        whole = ours(q, k, v)
        for rows in (slice(149, 150), slice(61, 70), [3, 150, 157, 160]):
            assert torch.equal(ours(q, k, v, rows), whole[rows])


def check_caps_and_sinks(dtype: torch.dtype, device: str) -> None:
    stop = torch.arange(1, 71, device=device)
    origin = torch.zeros_like(stop)
    inputs = randoms(dtype, device, (70, 6, 20), (70, 2, 20), (70, 2, 20), (6,))
    for cap, count in ((2.0, 3), (None, 4), (50.0, 4)):

        def ours(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, *, cap: float | None = cap) -> Tensor:
            last = slice(-len(q), None)
            spans = Spans(stop - 1, origin[last], origin[last], stop[last])
            return kernels.attention(q, k, v, spans, 0.3, cap=cap, sinks=sinks)

        def reference(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, cap: float | None = cap) -> Tensor:
            scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(3, 1)) * 0.3
            weights = (cap * (scores / cap).tanh() if cap else scores).exp().tril()
            mass = weights.sum(-1, True) + (0 if sinks is None else sinks.exp()[:, None, None])
            return torch.einsum("hqk,khd->qhd", weights / mass, v.repeat_interleave(3, 1))

        q, *others = inputs[:count]
        assert_matches_float64(ours, reference, [q, *others])
        assert torch.equal(ours(q[-3:], *others), ours(q, *others)[-3:])


def check_padded_attention(dtype: torch.dtype, device: str) -> None:
    """Padding before, inside and after the rows, where the queries are NaN and must reach no gradient."""
    real = torch.ones(3, 70, dtype=torch.bool, device=device)
    real[0, :9] = real[1, 20:23] = real[2, 5:] = False
    spans = spans_from_mask(3, 70, 70, lambda row, head, query, key: key <= query, attention_mask=real, device=device)
    row, padding = torch.arange(3, device=device).repeat_interleave(70), ~real.flatten()
    hidden = ((row[:, None] != row) | padding | ~torch.ones(210, 210, dtype=torch.bool, device=device).tril())[~padding]

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return kernels.attention(q + torch.where(padding, torch.nan, 0).to(q)[:, None, None], k, v, spans, 0.2)[
            ~padding
        ]

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = (torch.einsum("qhd,kd->hqk", q[~padding], k[:, 0]) * 0.2).masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.einsum("hqk,kd->qhd", weights, v[:, 0])

    assert_matches_float64(ours, reference, randoms(dtype, device, (210, 2, 16), (210, 1, 16), (210, 1, 16)))


def check_rows(dtype: torch.dtype, device: str) -> None:
    for width in (5, 2100):
        x, weight, bias = randoms(dtype, device, (21, width), (width,), (width,))

        def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-3).sqrt() * weight + bias

        def rms_norm(x: Tensor, weight: Tensor | float) -> Tensor:
            return x / (x.square().mean(-1, True) + 1e-3).sqrt() * weight

        for ours, reference, *parameters in (
            (lambda x, weight, bias: kernels.norm(x, weight, bias, 1e-3, True), layer_norm, weight, bias),
            (lambda x, weight: kernels.norm(x, weight, None, 1e-3, False), rms_norm, weight),
            (lambda x: kernels.norm(x, None, None, 1e-3, False), functools.partial(rms_norm, weight=1)),
            (kernels.row_sum, lambda x: x.sum(-1)),
            (kernels.softmax, lambda x: x.exp() / x.exp().sum(-1, True)),
            (lambda x: kernels.softmax(x, log=True), lambda x: x - x.exp().sum(-1, True).log()),
        ):
            assert_matches_float64(ours, reference, [x + 1, *parameters])
            assert_rows_stand_alone(lambda x, ours=ours, parameters=parameters: ours(x, *parameters), x)


def check_pointwise(dtype: torch.dtype, device: str) -> None:
    [x] = randoms(dtype, device, (61, 37))
    extremes = torch.tensor([-1e4, -100, -88, -20, 0, 20, 88, 100, 1e4, torch.nan], dtype=dtype, device=device)
    for name, stock in kernels.POINTWISE.items():
        assert_matches_float64(lambda x, name=name: kernels.pointwise(x, name), stock, [x * 3])
        assert_rows_stand_alone(lambda x, name=name: kernels.pointwise(x, name), x)
        expected = stock(extremes.double()).to(dtype)
        torch.testing.assert_close(kernels.pointwise(extremes, name), expected, equal_nan=True)


def _in_pieces(operation: Callable[[States], Tensor], offsets: list[int], **states: Tensor) -> Tensor:
    """Each sequence as an engine takes it: two tokens, one, none, and the rest, each from the state row before."""
    device = next(iter(states.values())).device
    starts, stops = torch.tensor([offsets[:-1], offsets[1:]], device=device)
    rows = 2 * torch.arange(len(starts), device=device)
    cuts = [starts, *((starts + count).minimum(stops) for count in (2, 3, 3)), stops]
    places = [torch.full_like(rows, -1), rows, rows, rows + 1, rows]
    steps = [Segments(*bounds, *ends) for bounds, ends in zip(pairwise(cuts), pairwise(places), strict=True)]
    return torch.stack([operation(States(segments, **states)) for segments in steps]).sum(0)


def check_convolution(dtype: torch.dtype, device: str) -> None:
    offsets = [0, 21, 22, 22, 27]
    whole = States(Segments.whole(torch.tensor(offsets, device=device)))
    for taps in (4, 2):
        x, weight = randoms(dtype, device, (offsets[-1], 131), (131, taps))

        def reference(x: Tensor, weight: Tensor) -> Tensor:
            padded = (functional.pad(x[first:end].T, (weight.shape[1], 0)) for first, end in pairwise(offsets))
            rows = [functional.conv1d(part, weight[:, None], groups=len(weight)).T[1:] for part in padded]
            return functional.silu(torch.cat(rows))

        assert_matches_float64(lambda x, weight: convolve(x, weight, whole), reference, [x, weight])
        pages = torch.full((8, 140, taps - 1), torch.nan, device=device)
        found = _in_pieces(functools.partial(convolve, x, weight), offsets, convolution=pages[:, 1:132].mT)
        assert torch.equal(found, convolve(x, weight, whole))


def stepwise_delta_rule(heads: Heads, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """One sequence, as the paper writes it: S ← λ (I - β k kᵀ) S + β k vᵀ."""
    size = heads.keys * heads.key_width
    q, k, v = qkv.split([size, size, heads.values * heads.value_width], 1)
    q, k = (x.unflatten(1, (heads.keys, -1)).repeat_interleave(heads.values // heads.keys, 1) for x in (q, k))
    q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    alpha = (1 + (a + dt_bias).exp()) ** -a_log.exp()
    state = qkv.new_zeros(heads[1:])
    identity = torch.eye(heads.key_width).to(qkv)
    out = []
    for query, key, value, decay, beta in zip(
        q, k, v.unflatten(1, (heads.values, -1)), alpha, b.sigmoid(), strict=True
    ):
        weighted = beta[:, None, None] * key[..., None]
        state = decay[:, None, None] * (identity - weighted * key[:, None]) @ state + weighted * value[:, None]
        out.append((query[:, None] @ state)[:, 0] / heads.key_width**0.5)
    return torch.stack(out)


def check_delta_rule(dtype: torch.dtype, device: str, lengths: Sequence[int] = (9, 1, 140, 5)) -> None:
    heads = Heads(2, 4, 18, 37)
    offsets = [0, *accumulate(lengths)]
    whole = States(Segments.whole(torch.tensor(offsets, device=device)))
    tokens = offsets[-1]
    qkv, a, b, dt_bias = randoms(dtype, device, (tokens, heads.channels), (tokens, 4), (tokens, 4), (4,))
    inputs = [qkv, 3 * a, b, torch.tensor([-6, -3, -1, 0], dtype=dtype, device=device), dt_bias]

    def reference(*inputs: Tensor) -> Tensor:
        sequences = zip(*(rows.split(list(lengths)) for rows in inputs[:3]), strict=True)
        return torch.cat([stepwise_delta_rule(heads, *sequence, *inputs[3:]) for sequence in sequences])

    value, gradient = errors(functools.partial(delta_rule, heads, whole), reference, inputs)
    eps = torch.finfo(dtype).eps
    assert value <= max(eps, _FLOAT32[device]), value
    # The decay's gradient is a running sum over up to 64 tokens, and its parameters' a sum of those.
    assert gradient <= max(2 * eps, 1e-4), gradient
    expected = delta_rule(heads, whole, *inputs)
    pages = torch.full((2 * len(lengths), 5, *heads[2:]), torch.nan, device=device)
    found = _in_pieces(lambda states: delta_rule(heads, states, *inputs), offsets, recurrent=pages[:, 1:])
    assert torch.equal(found, expected)
    q, k, v = (part.chunk(2, 1)[1] for part in qkv.split([36, 36, 148], 1))
    half = [torch.cat([q, k, v], 1), *(gate[..., 2:] for gate in inputs[1:])]
    assert torch.equal(delta_rule(heads._replace(keys=1, values=2), whole, *half), expected[:, 2:])


CHECKS: list[Callable[[torch.dtype, str], None]] = [
    check_linear,
    check_grouped_linear,
    check_attention,
    check_caps_and_sinks,
    check_padded_attention,
    check_rows,
    check_pointwise,
    check_convolution,
    check_delta_rule,
]


def _run(check: Callable[[torch.dtype, str], None], dtype: torch.dtype, sheet: Sheet) -> None:
    check(dtype, sheet.device)
    sheet.write({"name": f"{check.__name__} in {dtype}", "status": "passed"})


STEPS = {
    f"{check.__name__} in {dtype}": functools.partial(_run, check, dtype)
    for dtype in kernels.DTYPES
    for check in CHECKS
}
