"""The CUDA backend: launches the Triton kernels. Tensors come contiguous and checked from `kernels`."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.exact.backends import matmul_tiles, triton_gradients, triton_kernels, triton_recurrence
from tim_plugin.exact.kernels import POINTWISE
from tim_plugin.exact.recurrence import Heads, Segments
from tim_plugin.exact.spans import Spans

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A tile's rows where there are few: one tensor-core instruction on sm_90 takes this many.
_TILE_ROWS = 64
# Each sequence adds a tile of queries, and the host does not know their number. A program takes several if it must.
_SPARE_PROGRAMS = 256
_MOST_PROGRAMS = 65_535
# The elements that a program holds at once: 16 for each of its threads.
_ROW_BLOCK = 2048
# Enough to fill a GPU. Each adds up its own rows' part of the weight's gradient.
_NORM_PROGRAMS = 1024
# The first of `POINTWISE` have Triton kernels.
_TRITON_POINTWISE = 5
# The columns of a recurrent state that a program holds, and the channels of a convolution.
_STATE_COLUMNS = 32
_CHANNELS = 128


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Tensor | float | None, **constants: int
) -> None:
    # An input that is not aligned would get another variant of the kernel, which may sum in another order.
    # Recurrent states are written in place, and their kernels have one variant for any alignment.
    aligned = [
        value.clone() if isinstance(value, Tensor) and value.data_ptr() % 16 and name != "states" else value
        for name, value in zip(kernel.arg_names, arguments, strict=False)
    ]
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*aligned, **constants)


def _padded(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _count(size: int, tile: int) -> int:
    """Triton's own `cdiv` takes the host several microseconds."""
    return -(-size // tile)


def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, transposed: bool, out: Tensor
) -> None:
    m, n = out.shape
    groups = 0 if offsets is None else weight.shape[0]
    tile = matmul_tiles.choose(x.device, x.element_size(), m, n, groups)
    grid = ((_count(m, tile.M) + groups) * _count(n, tile.N),)
    constants = {"TRANSPOSED": transposed, "GROUPS": _padded(groups), **tile._asdict()}
    launch(triton_kernels.matmul, grid, x, weight, bias, out, offsets, m, n, x.shape[1], groups, **constants)


def outer(left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> None:
    groups, n, k = out.shape
    tile = {"M": 128 // left.element_size(), "N": 128, "K": 128}
    grid = (_count(k, tile["K"]), _count(n, tile["N"]), groups)
    launch(triton_gradients.outer, grid, left, right, out, offsets, n, k, num_warps=8, **tile)


def _attention_tile(q: Tensor, k: Tensor, v: Tensor, rows: int = _TILE_ROWS) -> dict[str, int]:
    group, width = q.shape[1] // k.shape[1], max(_padded(k.shape[2]), _padded(v.shape[2]))
    sizes = {"KV_HEADS": k.shape[1], "GROUP": group, "WIDTH": k.shape[2], "V_WIDTH": v.shape[2]}
    tile = {"HEADS": _padded(group, 1), "D": _padded(k.shape[2]), "V_D": _padded(v.shape[2])}
    tile |= {"QUERIES": max(1, rows // tile["HEADS"]), "KEYS": 64 if width * q.element_size() <= 256 else 16}
    return sizes | tile | {"num_stages": 2}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    spans: Spans,
    scale: float,
    cap: float,
    log_mass: Tensor,
    out: Tensor,
) -> None:
    if spans.slots.shape[0] >= 2**31:
        raise TimError(f"this step's block tables have {len(spans.slots)} slots, and exact mode takes fewer than 2^31")
    tile = _attention_tile(q, k, v) | {"num_stages": 3}
    queries = q.shape[0]
    grid = (k.shape[1], min(queries, _count(queries, tile["QUERIES"]) + _SPARE_PROGRAMS, _MOST_PROGRAMS))
    places = (spans.slots, spans.origin, spans.start, spans.stop, *spans.tiles(tile["QUERIES"]))
    launch(triton_kernels.attention, grid, q, k, v, sinks, out, log_mass, *places, scale, cap or None, **tile)


def attention_gradient(
    tensors: Sequence[Tensor], log_mass: Tensor, spans: Spans, scale: float, cap: float, grads: Sequence[Tensor]
) -> None:
    (q, k, v, out, grad), (grad_q, grad_k, grad_v), means = tensors, grads, torch.empty_like(log_mass)
    shared = (q, k, v, grad, log_mass, means, spans.slots, spans.start, spans.stop)
    tile = _attention_tile(q, k, v)
    grid = (_count(len(q), tile["QUERIES"]), k.shape[1])
    launch(triton_gradients.queries, grid, *shared, out, grad_q, len(q), scale, cap or None, **tile)
    # This one holds two float32 sums of the keys' size, and so fewer queries beside them.
    tile = _attention_tile(q, k, v, _TILE_ROWS // 2)
    grid = (_count(len(grad_k), tile["KEYS"]), k.shape[1])
    launch(
        triton_gradients.keys, grid, *shared, *spans.readers, grad_k, grad_v, len(grad_k), scale, cap or None, **tile
    )


def _by_row(kernel: triton.JITFunction, x: Tensor, *arguments: Tensor | float | None, **constants: int) -> None:
    rows, width = x.shape
    # A few rows of logits would leave most of the GPU idle, so each gets more threads.
    more = 4 if width > 16 * _ROW_BLOCK else 1
    launch(
        kernel, (rows,), x, *arguments, BLOCK=min(more * _ROW_BLOCK, _padded(width)), num_warps=4 * more, **constants
    )


def row_sum(x: Tensor, out: Tensor) -> None:
    _by_row(triton_kernels.row_sum, x, out, x.shape[1])


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool, out: Tensor) -> None:
    _by_row(triton_kernels.norm, x, weight, bias, out, x.shape[1], eps, CENTRED=centred)


def norm_gradient(x: Tensor, weight: Tensor, grad: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """Those of `x` and `weight`."""
    rows, width = x.shape
    block = _padded(width)
    tile = {"ROWS": max(1, _ROW_BLOCK // block), "BLOCK": block, "num_warps": min(16, max(4, block // 512))}
    programs = min(_count(rows, tile["ROWS"]), _NORM_PROGRAMS)
    grad_x = torch.empty_like(x)
    by_program = x.new_empty((programs, width), dtype=torch.float32)
    arguments = (x, weight, grad, grad_x, by_program, rows, width, eps)
    launch(triton_gradients.norm_gradient, (programs,), *arguments, CENTRED=centred, **tile)
    return grad_x, by_program.sum(0)


def softmax(x: Tensor, log: bool, out: Tensor) -> None:
    _by_row(triton_kernels.softmax, x, out, x.shape[1], LOG=log)


def pointwise(x: Tensor, function: int, out: Tensor) -> None:
    if function >= _TRITON_POINTWISE:  # torch's CUDA kernels run the same code for every element, at full accuracy
        out.copy_(list(POINTWISE.values())[function](x))
    elif spare := -x.numel() % 16:  # the kernel takes whole runs of 16, which it can load as vectors
        padded = torch.nn.functional.pad(x.view(-1), (0, spare))
        pointwise(padded, function, padded)
        out.view(-1).copy_(padded[:-spare])
    else:
        grid = (_count(x.numel(), _ROW_BLOCK),)
        launch(triton_kernels.pointwise, grid, x, out, x.numel() // 16, FUNCTION=function, BLOCK=_ROW_BLOCK)


def convolve(x: Tensor, weight: Tensor, segments: Segments, history: Tensor, out: Tensor) -> None:
    channels, taps = weight.shape
    grid = (len(segments.starts), _count(channels, _CHANNELS))
    tensors = (x, weight, out, *segments, history)
    tile = {"TAPS": taps, "TOKENS": _padded(taps, 8), "BLOCK": _CHANNELS}
    launch(triton_recurrence.convolve, grid, *tensors, *history.stride(), channels, **tile)


def delta_rule(
    inputs: Sequence[Tensor], heads: Heads, eps: float, segments: Segments, states: Tensor, out: Tensor
) -> None:
    grid = (len(segments.starts), heads.values, _count(heads.value_width, _STATE_COLUMNS))
    arguments: list[Tensor | float] = [*inputs, out, *segments, states, states.stride(0), eps, heads.key_width**-0.5]
    sizes = dict(zip(("KEY_HEADS", "HEADS", "WIDTH", "V_WIDTH"), heads, strict=True))
    launch(triton_recurrence.delta_rule, grid, *arguments, **sizes, D=_padded(heads.key_width), BLOCK=_STATE_COLUMNS)


def _sweep(kernel: triton.JITFunction, shared: Sequence[Tensor], *arguments: Tensor | int | None) -> None:
    *_, grad_states, starts, _ = shared
    heads, width, v_width = grad_states.shape[1:]
    sizes = {"HEADS": heads, "WIDTH": width, "V_WIDTH": v_width, "D": _padded(width), "V_D": _padded(v_width)}
    launch(kernel, (len(starts), heads), *shared, *arguments, **sizes, num_warps=8)


def delta_reverse(
    shared: Sequence[Tensor], q: Tensor, residuals: Tensor | None, grad_k: Tensor | None, period: int
) -> None:
    _sweep(triton_recurrence.delta_reverse, shared, q, residuals, grad_k, period)


def delta_replay(
    shared: Sequence[Tensor], v: Tensor, residuals: Tensor, grad_q: Tensor, grad_k: Tensor, anchors: Tensor, period: int
) -> None:
    _sweep(triton_recurrence.delta_replay, shared, v, residuals, grad_q, grad_k, anchors, period)
