# mypy: disable-error-code="no-untyped-def"
"""The functions of `head_passes`, each as one kernel that reads a block's values from memory once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The columns that a program holds at once.
_BLOCK = 1024


def add_sums(values: Tensor, start: int, factor: Tensor, ids: Tensor, chosen: Tensor, sums: Tensor) -> None:
    tokens, columns = values.shape
    arguments = (values, factor, ids, chosen, sums, start, columns, ids.shape[1])
    with torch.cuda.device_of(values):
        row_sums[(tokens,)](*arguments, MOMENT=len(sums) > 2, BLOCK=_BLOCK)


def gradient(
    values: Tensor,
    start: int,
    factor: Tensor,
    total: Tensor,
    slope: Tensor,
    curve: Tensor | None,
    token: Tensor,
    by_token: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    tokens, columns = values.shape
    grad = values if dtype == values.dtype else torch.empty_like(values, dtype=dtype)
    arguments = (values, grad, factor, total, slope, curve, token, by_token, start, columns)
    with torch.cuda.device_of(values):
        row_gradient[(tokens,)](*arguments, BLOCK=_BLOCK)
    return grad


@triton.jit(do_not_specialize=["sums", "start", "count"])
def row_sums(values, factors, ids, chosen, sums, start, columns, count, MOMENT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    values += row * columns
    for first in range(0, count, 32):
        place = first + tl.arange(0, 32)
        column = tl.load(ids + row * count + place, place < count, start - 1) - start
        here = (column >= 0) & (column < columns)
        tl.store(chosen + row * count + place, tl.load(values + column, here), here)

    lanes = tl.arange(0, BLOCK)
    highest = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, columns, BLOCK):
        highest = tl.maximum(highest, tl.load(values + first + lanes, first + lanes < columns, float("-inf")))
    peak = tl.max(highest, 0)

    factor = tl.load(factors + row)
    mass = tl.zeros((BLOCK,), tl.float32)
    moment = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, columns, BLOCK):
        inside = first + lanes < columns
        shifted = (tl.load(values + first + lanes, inside, 0.0) - peak) * factor
        terms = tl.where(inside, tl.exp(shifted), 0.0)
        mass += terms
        moment += terms * shifted
    tokens = tl.num_programs(0)
    tl.store(sums + row, peak * factor)
    tl.store(sums + tokens + row, tl.sum(mass, 0))
    if MOMENT:
        tl.store(sums + 2 * tokens + row, tl.sum(moment, 0))


@triton.jit(do_not_specialize=["start"])
def row_gradient(values, grad, factors, totals, slopes, curves, tokens, by_tokens, start, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(factors + row)
    total = tl.load(totals + row)
    slope = tl.load(slopes + row)
    own = (tl.load(tokens + row) - start).to(tl.int32)
    by_token = tl.load(by_tokens + row)
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        log_probs = tl.load(values + row * columns + column, column < columns, 0.0) * factor - total
        weight = slope if curves is None else slope + tl.load(curves + row) * log_probs
        terms = tl.exp(log_probs) * weight + tl.where(column == own, by_token, 0.0)
        tl.store(grad + row * columns + column, terms, column < columns)
