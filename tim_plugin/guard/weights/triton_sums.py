# mypy: disable-error-code="no-untyped-def"
"""The sums of each row and column of a stack of matrices, in one kernel that reads it once. All wrap modulo 2³²."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tim_plugin.guard.weights.sums import CODES, SAMPLE_STRIDE, SAMPLES, ChecksumLayout

# A program takes so many tiles, one below the other, so that it makes an atomic addition for every 85 elements.
_ROWS, _COLUMNS, _TILES = 32, 128, 8


def add_lines(stack: Tensor, layout: ChecksumLayout, lines: Tensor, first: int) -> None:
    """Into int32 `lines`, from row `first`, which hold zeros: for each dtype a matrix's rows and columns, then the
    sample."""
    programs, constants = _launch_of(layout)
    values = stack.view(torch.int16) if layout.own == torch.bfloat16 else stack
    sizes = layout.height, layout.width, *stack.stride()
    with torch.cuda.device_of(stack):
        line_sums[(stack.shape[0] * programs,)](values, lines, first, programs, *sizes, *constants)


@functools.lru_cache(1024)
def _launch_of(layout: ChecksumLayout) -> tuple[int, tuple[int, ...]]:
    """The programs for each matrix, and the kernel's constants."""
    programs = triton.cdiv(layout.height, _ROWS * _TILES) * triton.cdiv(layout.width, _COLUMNS)
    codes = sum(CODES[dtype] << 2 * place for place, dtype in enumerate(layout.dtypes))
    return programs, (CODES[layout.own], codes, len(layout.dtypes), SAMPLES, SAMPLE_STRIDE, _ROWS, _COLUMNS, _TILES)


@triton.jit
def _word(values, OWN: tl.constexpr):
    """float32's bits. bfloat16 comes as int16."""
    return values.to(tl.int32) << 16 if OWN == 0 else values.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _rounded(word, OWN: tl.constexpr, CODE: tl.constexpr):
    if CODE != OWN and CODE == 0:  # to the nearest even, and a NaN as CUDA converts it
        word = tl.where((word & 0x7FFFFFFF) > 0x7F800000, 0x7FFF0000, word + 0x7FFF + ((word >> 16) & 1)) >> 16 << 16
    elif CODE != OWN and CODE == 1:
        word = word.to(tl.float32, bitcast=True).to(tl.float16).to(tl.float32).to(tl.int32, bitcast=True)
    return word


@triton.jit
def _hashes(word):
    bits = (word >> 16) + (word << 16)
    return bits * (2 * bits + 1)


@triton.jit(do_not_specialize=["first", "programs", "height"])
def line_sums(
    stack,
    lines,
    first,
    programs,
    height,
    width,
    matrix_step,
    row_step,
    column_step,
    OWN: tl.constexpr,
    CODES: tl.constexpr,
    DTYPES: tl.constexpr,
    SAMPLES: tl.constexpr,
    SAMPLE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
):
    """`CODES` has two bits for each of up to three dtypes. What lies outside a matrix reads as 0, whose hash is 0."""
    matrix, program = (tl.program_id(0) // programs).to(tl.int64), (tl.program_id(0) % programs).to(tl.int64)
    across, span = tl.cdiv(width, COLUMNS), height + width
    top, columns = program // across * ROWS * TILES, program % across * COLUMNS + tl.arange(0, COLUMNS)
    stack += matrix * matrix_step
    lines += (first + matrix) * (DTYPES * span + SAMPLES)

    one, two, three = (
        tl.zeros((ROWS, COLUMNS), tl.int32),
        tl.zeros((ROWS, COLUMNS), tl.int32),
        tl.zeros((ROWS, COLUMNS), tl.int32),
    )
    for start in range(top, tl.minimum(top + ROWS * TILES, height), ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        inside = (rows < height)[:, None] & (columns < width)[None, :]
        word = _word(tl.load(stack + rows[:, None] * row_step + columns[None, :] * column_step, inside, 0), OWN)
        for place in tl.static_range(DTYPES):
            hashed = _hashes(_rounded(word, OWN, (CODES >> 2 * place) & 3))
            tl.atomic_add(lines + place * span + rows, tl.sum(hashed, 1), rows < height, sem="relaxed")
            if place == 0:
                one += hashed
            elif place == 1:
                two += hashed
            else:
                three += hashed
    for place in tl.static_range(DTYPES):
        total = one if place == 0 else two if place == 1 else three
        tl.atomic_add(lines + place * span + height + columns, tl.sum(total, 0), columns < width, sem="relaxed")

    if program == 0:
        index = tl.arange(0, SAMPLES).to(tl.int64)
        row, column = (2 * index + 1) * height // (2 * SAMPLES), (2 * index + 1) * SAMPLE_STRIDE % width
        sample = _word(tl.load(stack + row * row_step + column * column_step), OWN)
        tl.store(lines + DTYPES * span + index, _rounded(sample, OWN, 0))
