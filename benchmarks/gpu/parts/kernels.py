"""Each batch-invariant kernel in bf16 at the models' shapes: against float64, in other batches, and beside torch's."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.sheet import Sheet, named
from tests.fixtures.accuracy import BF16, BF16_GRADIENT, FLOAT32, differing, errors, randoms
from tests.fixtures.kernel_checks import stepwise_delta_rule
from tests.fixtures.shapes import SIZES
from tim_plugin.exact import kernels, recurrence
from tim_plugin.exact.backends import matmul_tiles
from tim_plugin.exact.spans import Spans

Function = Callable[..., Tensor]
_REPEATS, _CALLS = 7, 10
_EPS = 1e-6


def _accuracy(
    sheet: Sheet, name: str, ours: Function, reference: Function, inputs: Sequence[Tensor], limit: float = BF16
) -> None:
    value, gradient = errors(ours, reference, inputs)
    sheet.at_most(f"{name}: error", value, limit)
    sheet.at_most(f"{name}: error of the gradients", gradient, BF16_GRADIENT)


def _speed(sheet: Sheet, name: str, ours: Function, stock: Function, *inputs: Tensor) -> None:
    sheet.time(name, {"torch": lambda: stock(*inputs), "exact": lambda: ours(*inputs)}, _REPEATS, _CALLS)


def _backward_speed(sheet: Sheet, name: str, ours: Function, stock: Function, *inputs: Tensor) -> None:
    """For the operations whose backward pass has kernels of its own."""
    leaves = [each.detach().requires_grad_() for each in inputs]

    def backward_of(function: Function) -> Callable[[], object]:
        out = function(*leaves)
        return functools.partial(torch.autograd.grad, out, leaves, torch.ones_like(out), retain_graph=True)

    sheet.time(f"{name}, backward", {"torch": backward_of(stock), "exact": backward_of(ours)}, _REPEATS, _CALLS)


def _by_row(sheet: Sheet, name: str, ours: Function, stock: Function, *inputs: Tensor, limit: float = BF16) -> None:
    """For an operation whose first input has a row for each token, and which torch also has in float64."""
    (x, *others), decoding = inputs, SIZES[sheet.device].decoding
    _accuracy(sheet, name, ours, stock, inputs, limit)
    whole, parts = ours(*inputs), (slice(1), slice(3, 3 + decoding), slice(1, None))
    changed = sum(differing(ours(x[rows], *others), whole[rows]) for rows in parts)
    sheet.at_most(f"{name}: values that change with the batch", changed, 0)
    for rows in (len(x), decoding):
        _speed(sheet, f"{name}, {rows} tokens", ours, stock, x[:rows], *others)


def matmul(sheet: Sheet) -> None:
    sizes = SIZES[sheet.device]
    hidden, inner = sizes.dense.hidden, sizes.dense.intermediate
    projections = {"up": (inner, hidden), "down": (hidden, inner), "router": (sizes.moe.experts, hidden)}
    for name, shape in (projections | {"head": (sizes.dense.vocabulary, hidden)}).items():
        x, weight = randoms(torch.bfloat16, sheet.device, (sizes.tokens, shape[1]), shape)
        _by_row(sheet, f"matmul, {name}", kernels.linear, functional.linear, x, weight)
    wide = functools.partial(kernels.linear, dtype=torch.float32)
    _accuracy(sheet, "matmul, head into float32", wide, functional.linear, (x, weight), FLOAT32)


def matmul_tiles_agree(sheet: Sheet) -> None:
    if not matmul_tiles.is_hopper(torch.device(sheet.device)):
        sheet.skipped("matmul tiles", "only on Hopper does the tile follow the batch")
        return
    x, weight, bias = randoms(torch.bfloat16, sheet.device, (300, 1040), (528, 1040), (528,))
    products = {
        "bf16": functools.partial(kernels.linear, x, weight, dtype=torch.float32),
        "transposed": functools.partial(kernels.linear, x, weight.T.contiguous().T, bias, dtype=torch.float32),
        "float16": functools.partial(kernels.linear, x.half() / 3, weight.half() / 3, dtype=torch.float32),
    }
    for name, product in products.items():
        expected = product()
        changed = 0
        for tile in matmul_tiles.HOPPER:
            with mock.patch.object(matmul_tiles, "choose", return_value=tile):
                changed += differing(product(), expected)
        sheet.at_most(f"matmul, {name}: float32 sums that change with the tile", changed, 0)


def grouped_matmul(sheet: Sheet) -> None:
    sizes = SIZES[sheet.device]
    moe = sizes.moe
    for tokens in (sizes.tokens, sizes.decoding):
        shapes = (tokens * moe.top_k, moe.hidden), (moe.experts, 2 * moe.intermediate, moe.hidden)
        x, weight = randoms(torch.bfloat16, sheet.device, *shapes)
        # Squaring makes the load uneven, and the last expert gets no row.
        experts = (torch.rand(len(x), device=sheet.device).square() * (moe.experts - 1)).long().sort().values
        offsets = torch.searchsorted(experts, torch.arange(moe.experts + 1, device=sheet.device))
        _experts(sheet, f"grouped matmul, {tokens} tokens", x, weight, offsets)


def _experts(sheet: Sheet, name: str, x: Tensor, weight: Tensor, offsets: Tensor) -> None:
    def reference(x: Tensor, weight: Tensor) -> Tensor:
        groups = zip(weight.unbind(), pairwise(offsets.tolist()), strict=True)
        return torch.cat([x[first:end] @ matrix.T for matrix, (first, end) in groups])

    ours, ends, cut = functools.partial(kernels.linear, offsets=offsets), offsets[1:].int(), len(x) // 3
    _accuracy(sheet, name, ours, reference, (x, weight))
    later = kernels.linear(x[cut:], weight, offsets=(offsets - cut).clamp(min=0))
    sheet.at_most(f"{name}: values that change with the batch", differing(later, ours(x, weight)[cut:]), 0)
    for speed in (_speed, _backward_speed):
        speed(sheet, name, ours, lambda x, weight: functional.grouped_mm(x, weight.mT, offs=ends), x, weight)


def attention(sheet: Sheet) -> None:
    sizes = SIZES[sheet.device]
    for shape in (sizes.dense, sizes.moe):
        shapes = [(sizes.tokens, heads, shape.head_width) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        _causal(
            sheet,
            f"attention, {shape.heads} heads on {shape.kv_heads}",
            *randoms(torch.bfloat16, sheet.device, *shapes),
        )


def _causal(sheet: Sheet, name: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Over packed rows of one length."""
    length, scale = SIZES[sheet.device].length, q.shape[-1] ** -0.5
    slots = torch.arange(len(q), device=q.device)
    origin, last = slots // length * length, slots[length - 1 :: length]
    prefill, decode = Spans(slots, origin, origin, slots + 1), Spans(slots, origin[last], origin[last], last + 1)

    def by_head(states: Tensor) -> Tensor:
        return states.unflatten(0, (len(last), -1)).transpose(1, 2)

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (by_head(each.repeat_interleave(q.shape[1] // each.shape[1], 1)) for each in (k, v))
        later = slots[:length] > slots[:length, None]
        weights = (by_head(q) @ k.mT * scale).masked_fill(later, -torch.inf).softmax(-1)
        return (weights @ v).transpose(1, 2).flatten(0, 1)

    def stock(*states: Tensor, causal: bool = True) -> Tensor:
        q, k, v = map(by_head, states)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    whole, single = (functools.partial(kernels.attention, spans=spans, scale=scale) for spans in (prefill, decode))
    _accuracy(sheet, name, whole, reference, (q, k, v))
    changed = differing(single(q[last], k, v), whole(q, k, v)[last])
    sheet.at_most(f"{name}: values that differ between decoding and prefill", changed, 0)
    for speed in (_speed, _backward_speed):
        speed(sheet, f"{name}, prefill of {len(last)} x {length}", whole, stock, q, k, v)
    _speed(sheet, f"{name}, decoding of {len(last)}", single, functools.partial(stock, causal=False), q[last], k, v)


def rows(sheet: Sheet) -> None:
    sizes = SIZES[sheet.device]
    dense = sizes.dense
    shapes = (sizes.tokens, dense.hidden), (dense.hidden,), (sizes.tokens, dense.intermediate)
    x, weight, inner, logits = randoms(torch.bfloat16, sheet.device, *shapes, (sizes.length, dense.vocabulary))

    def our_norm(x: Tensor, weight: Tensor) -> Tensor:
        return kernels.norm(x, weight, None, _EPS, centred=False)

    _by_row(sheet, "RMSNorm", our_norm, lambda x, weight: functional.rms_norm(x, weight.shape, weight, _EPS), x, weight)
    _by_row(sheet, "SiLU", functools.partial(kernels.pointwise, name="silu"), functional.silu, inner)
    _by_row(sheet, "sum", kernels.row_sum, lambda x: x.sum(-1), x, limit=FLOAT32)
    log_softmax = functools.partial(kernels.softmax, log=True)
    _by_row(sheet, "log-softmax", log_softmax, lambda x: x.log_softmax(-1), logits.float(), limit=FLOAT32)


def _whole_rows(sheet: Sheet, count: int, length: int) -> recurrence.States:
    return recurrence.States(recurrence.Segments.whole(torch.arange(count + 1, device=sheet.device) * length))


def _delta_heads(sheet: Sheet) -> recurrence.Heads:
    """On a GPU, those of transformers' default Qwen3.5."""
    dense = SIZES[sheet.device].dense
    return recurrence.Heads(dense.heads, 2 * dense.heads, dense.head_width, dense.head_width)


def convolution(sheet: Sheet) -> None:
    sizes = SIZES[sheet.device]
    channels = _delta_heads(sheet).channels
    inputs = randoms(torch.bfloat16, sheet.device, (sizes.tokens, channels), (channels, 4))
    ours = functools.partial(recurrence.convolve, states=_whole_rows(sheet, sizes.rows, sizes.length))

    def stock(x: Tensor, weight: Tensor) -> Tensor:
        by_channel = functional.pad(x.unflatten(0, (sizes.rows, -1)).mT, (3, 0))
        return functional.silu(functional.conv1d(by_channel, weight[:, None], groups=channels)).mT.flatten(0, 1)

    _accuracy(sheet, "causal convolution", ours, stock, inputs)
    for speed in (_speed, _backward_speed):
        speed(sheet, f"causal convolution, {sizes.rows} x {sizes.length}", ours, stock, *inputs)


def delta_rule(sheet: Sheet) -> None:
    """Beside transformers' own chunked and stepwise code, which is slower than flash-linear-attention's kernels."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    sizes = SIZES[sheet.device]
    heads = _delta_heads(sheet)
    gate = (sizes.tokens, heads.values)
    qkv, a, b, a_log = randoms(torch.bfloat16, sheet.device, (sizes.tokens, heads.channels), gate, gate, gate[1:])
    parameters = (a_log - 3, a_log)

    def ours(states: recurrence.States, *by_token: Tensor) -> Tensor:
        return recurrence.delta_rule(heads, states, *(*by_token, *parameters))

    def stock(function: Function, state: Tensor | None, rows: int, *by_token: Tensor) -> Tensor:
        *vectors, log_decay, beta = recurrence.delta_factors(heads, *(*by_token, *parameters))
        q, k, v = (vector.unflatten(0, (rows, -1)) for vector in vectors)
        gates = {"g": log_decay.view(q.shape[:3]), "beta": beta.view(q.shape[:3])}
        return function(q, k, v, **gates, initial_state=state, output_final_state=state is not None)[0]

    short = [rows[: sizes.longest] for rows in (qkv, a, b)]
    one_row = functools.partial(recurrence.delta_rule, heads, _whole_rows(sheet, 1, len(short[0])))
    _accuracy(sheet, "delta rule", one_row, functools.partial(stepwise_delta_rule, heads), [*short, *parameters])
    whole = functools.partial(ours, _whole_rows(sheet, sizes.rows, sizes.length))
    chunked = functools.partial(stock, qwen.torch_chunk_gated_delta_rule, None, sizes.rows)
    for speed in (_speed, _backward_speed):
        speed(sheet, f"delta rule, prefill of {sizes.rows} x {sizes.length}", whole, chunked, qkv, a, b)

    rows = torch.arange(sizes.decoding, device=sheet.device)
    memory = torch.zeros(len(rows), *heads[1:], device=sheet.device)
    step = functools.partial(ours, recurrence.States(recurrence.Segments(rows, rows + 1, rows, rows), None, memory))
    prefill = ours(_whole_rows(sheet, 1, len(short[0])), *short)
    decoded = [step(*(x[token].expand(len(rows), -1) for x in short))[-1] for token in range(len(prefill))]
    sheet.at_most(
        "delta rule: values that differ between decoding and prefill", differing(torch.stack(decoded), prefill), 0
    )
    stepwise = functools.partial(stock, qwen.torch_recurrent_gated_delta_rule, memory, len(rows))
    _speed(sheet, f"delta rule, decoding of {len(rows)}", step, stepwise, qkv[rows], a[rows], b[rows])


STEPS = named(matmul, matmul_tiles_agree, grouped_matmul, attention, rows, convolution, delta_rule)
