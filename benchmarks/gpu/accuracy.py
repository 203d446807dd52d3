"""How far a result lies from float64, and how far it may."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Rounding to bf16 moves a value by up to 2⁻⁸ of itself. Attention also rounds its weights.
BF16 = 2.0**-7
# A backward pass rounds the incoming gradient and its own intermediates too.
BF16_GRADIENT = 2.0**-6
# Through a block of several operations, each of which rounds.
BF16_BLOCK = 2.0**-5
# Float32 sums of thousands of terms on tensor cores, which truncate. A bf16 result is at least ten times as far off.
FLOAT32 = 5e-5


def randoms(dtype: torch.dtype, device: str | torch.device, *shapes: Sequence[int], seed: int = 0) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.randn(shape, generator=generator, device=device).to(dtype) for shape in shapes]


def error(found: Tensor, truth: Tensor) -> float:
    """The larger relative error: in the 2-norm, which sees a small bias, or the maximum, which sees one bad element."""
    if found.shape != truth.shape:
        raise ValueError(f"a result is shaped {list(found.shape)}; expected {list(truth.shape)}")
    truth = truth.detach().double()
    gap = found.detach().double() - truth
    return torch.maximum(gap.norm() / truth.norm(), gap.abs().max() / truth.abs().max()).item()


def errors(
    ours: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[float, float]:
    """That of the result, and the largest of the gradients', with `reference` run on the same values in float64."""
    narrow = [each.detach().requires_grad_() for each in inputs]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = ours(*narrow), reference(*wide)
    [upstream] = randoms(found.dtype, found.device, found.shape, seed=1)
    pairs = zip(
        torch.autograd.grad(found, narrow, upstream),
        torch.autograd.grad(expected, wide, upstream.double()),
        strict=True,
    )
    # torch's maximum keeps a NaN, where Python's may drop it.
    return error(found, expected), torch.tensor([error(*pair) for pair in pairs]).max().item()


def differing(left: Tensor, right: Tensor) -> int:
    """A NaN differs from itself."""
    return int((left != right).sum())
