"""The formats in which engines hold weights, each as the values that a matrix takes once it is stored and restored."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tim_plugin.errors import TimError, suggest
from tim_plugin.hf.precision import QUANTIZATIONS, UNQUANTIZED, quantize

_FP8_MAX = 448.0
_FP8_BLOCK = 128
_INT4_GROUP = 32
_NF4_BLOCK = 64
_NF4_QUANTILE = 0.9677083  # of its outermost levels
# The engines' kernels take no smaller magnitude for a group of activations.
_LEAST_ACTIVATION = 1e-10
# Rounding holds several float32 copies of what it works on, which is at most this many elements.
_CHUNK_ELEMENTS = 2**24
_OTHER_THAN_PROJECTIONS = re.compile(r"norm|\bconv1d\b|shared_expert_gate")
# Given a matrix of whole blocks and their size: the FP8 codes, and a scale for each block.
BlockQuantizer = Callable[[Tensor, tuple[int, int]], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Format:
    """One scale covers `rows` outputs and `columns` inputs, where 0 is all of them.

    `restore` takes [..., outputs, inputs], a whole number of blocks. `activations` rounds a layer's input.
    `quantizer` gives the codes and scales of a format that has them.
    """

    description: str
    rows: int
    columns: int
    restore: Callable[[Tensor], Tensor]
    activations: Callable[[Tensor], Tensor] | None = None
    quantizer: BlockQuantizer | None = None

    @property
    def name(self) -> str:
        """Returns its key in `FORMATS`, or else its description."""
        return next(
            (name for name, known in FORMATS.items() if known.description == self.description), self.description
        )


def is_projection(name: str) -> bool:
    """Returns whether vLLM and SGLang would quantise this weight: not an embedding, the head, a router or a norm."""
    return not UNQUANTIZED.search(name) and not _OTHER_THAN_PROJECTIONS.search(name)


def _is_not_excluded(name: str) -> bool:
    return not UNQUANTIZED.search(name)


@dataclass(frozen=True)
class Scheme:
    """Describes how one engine holds a model.

    `covers` takes a weight's Hugging Face name, and `dtype` is the engine's own.
    """

    format: Format
    covers: Callable[[str], bool] = is_projection
    dtype: torch.dtype = torch.bfloat16
    # Whether the engine holds codes and scales, as vLLM and SGLang do, and not the values that they stand for.
    keeps_codes: bool = False

    def encode(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes of `matrix`, and a matrix of the scales of its blocks."""
        assert self.format.quantizer
        block = self.format.rows, self.format.columns
        height, width = matrix.shape
        padded = _padded(matrix.to(self.dtype), *block)
        codes, scales = self.format.quantizer(padded, block)
        return codes[:height, :width], scales.reshape(len(padded) // block[0], -1)

    def round(self, weight: Tensor, parts: int = 1, transposed: bool = False) -> Tensor:
        """Returns `weight` as the engine holds it.

        Its outputs are those of `parts` projections, which the sync sends apart.
        """
        if transposed:
            return self.round(weight.mT, parts).mT
        return self._rounded(self.format.restore, weight.unflatten(-2, (parts, -1)), self.format.rows).flatten(-3, -2)

    def round_input(self, values: Tensor) -> Tensor:
        assert self.format.activations
        return self._rounded(self.format.activations, values.reshape(-1, 1, values.shape[-1]), 1).view(values.shape)

    def _rounded(self, function: Callable[[Tensor], Tensor], matrices: Tensor, rows: int) -> Tensor:
        """Rounds [..., outputs, inputs], a few matrices or a few blocks of `rows` at a time."""
        source = matrices.flatten(0, -3)
        result = source.new_empty(source.shape)
        _, height, width = source.shape
        rows = rows or height
        count = max(_CHUNK_ELEMENTS // max(height * width, 1), 1)
        length = max(_CHUNK_ELEMENTS // (rows * width), 1) * rows
        for first, start in itertools.product(range(0, len(source), count), range(0, height, length)):
            chunk = (slice(first, first + count), slice(start, start + length))
            restored = _in_whole_blocks(function, source[chunk].to(self.dtype), rows, self.format.columns)
            result[chunk] = restored.to(self.dtype)
        return result.view(matrices.shape)


def sent_as(name: str, module: nn.Module | None) -> tuple[int, bool]:
    """Returns `parts` and `transposed` for a weight of a Hugging Face module.

    GPT-2's Conv1D stores [inputs, outputs].
    """
    return 2 if name.endswith("gate_up_proj") else 1, type(module).__name__ == "Conv1D"


def _in_whole_blocks(function: Callable[[Tensor], Tensor], values: Tensor, rows: int, columns: int) -> Tensor:
    height, width = values.shape[-2:]
    return function(_padded(values, rows, columns))[..., :height, :width]


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    """Zeros fill the last blocks, and change no scale."""
    height, width = values.shape[-2:]
    padding = (0, -width % columns if columns else 0, 0, -height % rows)
    return nn.functional.pad(values, padding) if any(padding) else values


def _fp8_blocks(matrix: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    blocks = matrix.float().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    factor = torch.div(_FP8_MAX, largest).where(largest > 0, 1.0)
    codes = (blocks * factor).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(matrix.shape), factor.reciprocal()


def _restore_fp8_blocks(quantizer: BlockQuantizer, weight: Tensor) -> Tensor:
    matrix = weight.flatten(0, -2)  # all experts in one call
    codes, scales = quantizer(matrix, (_FP8_BLOCK, _FP8_BLOCK))
    blocks = codes.float().view(len(matrix) // _FP8_BLOCK, _FP8_BLOCK, -1, _FP8_BLOCK)
    return blocks.mul_(scales.reshape(len(blocks), 1, -1, 1)).view(weight.shape)


def _restore_fp8_groups(values: Tensor) -> Tensor:
    groups = values.float().unflatten(-1, (-1, _FP8_BLOCK))
    scale = groups.abs().amax(-1, keepdim=True).clamp_(min=_LEAST_ACTIVATION) / _FP8_MAX
    return (groups / scale).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).float().mul_(scale).flatten(-2)


def _restore_integers(limit: int, group: int, least: float, weight: Tensor) -> Tensor:
    """The quantisation is symmetric. The scale and the division are in the weight's own 16 bits, as in vLLM."""
    groups = weight.unflatten(-1, (-1, group or weight.shape[-1]))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=least) / limit
    codes = (groups / scale).nan_to_num_(0.0).round_().clamp_(-limit, limit)
    return codes.float().mul_(scale).flatten(-2)


def _restore_as_one(scheme: str, weight: Tensor) -> Tensor:
    return quantize(weight.flatten(-2), scheme).view(weight.shape)


def _restore_nf4(weight: Tensor) -> Tensor:
    """This is QLoRA's format: sixteen quantiles of a normal distribution, scaled to each block's largest magnitude."""
    below = -torch.special.ndtri(torch.linspace(_NF4_QUANTILE, 0.5, 8))
    above = torch.special.ndtri(torch.linspace(0.5, _NF4_QUANTILE, 9))
    levels = (torch.cat([below[:-1], above]) / above[-1]).to(weight.device)
    blocks = weight.float().unflatten(-1, (-1, _NF4_BLOCK))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12)
    codes = torch.bucketize((blocks / scale).contiguous(), levels.unfold(0, 2, 1).mean(1))
    return (levels[codes] * scale).flatten(-2)


def unscaled(dtype: torch.dtype, values: Tensor) -> Tensor:
    """Returns `values` after a cast to an 8-bit float and back."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype).to(values.dtype)


def block_fp8(quantizer: BlockQuantizer = _fp8_blocks) -> Format:
    """Where the sync's own `quantizer` is given, the codes are the engine's on any device."""
    restore = functools.partial(_restore_fp8_blocks, quantizer)
    text = "FP8 weights in blocks of 128 by 128, and FP8 activations in groups of 128"
    return Format(text, _FP8_BLOCK, _FP8_BLOCK, restore, _restore_fp8_groups, quantizer)


FORMATS = {
    **{
        name: Format(f"{name.upper()} weights, a scale for each row", 1, 0, functools.partial(quantize, scheme=name))
        for name in QUANTIZATIONS
    },
    "fp8_block": block_fp8(),
    "int8_channel": Format("INT8 weights, by channel", 1, 0, functools.partial(_restore_integers, 127, 0, 0.0)),
    "int4_group": Format(
        "INT4 weights in groups of 32", 1, _INT4_GROUP, functools.partial(_restore_integers, 7, _INT4_GROUP, 1e-6)
    ),
}
# Those that only other engines have.
FOREIGN_FORMATS = {
    **{
        f"{name}_tensor": Format(
            f"{name.upper()} weights, a scale for each matrix", 0, 0, functools.partial(_restore_as_one, name)
        )
        for name in QUANTIZATIONS
    },
    "int4_nf4": Format("NF4 weights in blocks of 64", 1, _NF4_BLOCK, _restore_nf4),
    "fp8_unscaled": Format("FP8 weights with no scale", 1, 0, functools.partial(unscaled, torch.float8_e4m3fn)),
    "int4_group_128": Format(
        "INT4 weights in groups of 128", 1, 128, functools.partial(_restore_integers, 7, 128, 1e-6)
    ),
}


def built_in_scheme(name: str, dtype: torch.dtype) -> Scheme:
    """Returns the scheme of the built-in engine under `rollout.quantization=NAME`."""
    if name not in FORMATS:
        raise TimError(f"unknown quantization {name!r}. {suggest(name, FORMATS)}")
    return Scheme(FORMATS[name], _is_not_excluded if name in QUANTIZATIONS else is_projection, dtype)
