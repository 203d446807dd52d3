"""The two passes of the float32 head over a block of its values: in torch, and on a GPU in one kernel each.

`values` are float32 [tokens, columns], and may be overwritten. Their first column is the vocabulary's `start`.
The logits are `factor` times them. Other arguments have a row for each token.
"""

import functools
import sys
from types import ModuleType

import torch
from torch import Tensor

from tim_plugin import fused

# More columns than a kernel takes at once, and no whole number of its steps.
_PROBE = (3, 1040)


def add_sums(values: Tensor, start: int, factor: Tensor, ids: Tensor, chosen: Tensor, sums: Tensor) -> None:
    """Puts the values of those `ids` that are in the block into `chosen`.

    With z a logit less the highest, `sums` gets that highest logit, Σ exp(z) and, if it has a third row, Σ z · exp(z).
    """
    column, here = _locate(values, start, ids)
    torch.where(here, values.gather(1, column), chosen, out=chosen)
    peak = values.amax(1, keepdim=True) * factor
    shifted = torch.addcmul(-peak, values, factor, out=values)
    has_moment = len(sums) > 2
    terms = shifted.exp() if has_moment else shifted.exp_()
    sums[0] = peak[:, 0]
    torch.sum(terms, 1, out=sums[1])
    if has_moment:
        torch.sum(terms.mul_(shifted), 1, out=sums[2])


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
    """Returns p · (slope + curve · log p), plus `by_token` in the column of `token`. log p is a logit less `total`."""
    log_probs = torch.addcmul(-total, values, factor, out=values)
    if curve is None:
        grad = log_probs.exp_().mul_(slope)
    else:
        grad = log_probs.exp()
        grad *= torch.addcmul(slope, log_probs, curve, out=log_probs)
    add_at(grad, start, token, by_token)
    return grad.to(dtype)


def add_at(grad: Tensor, start: int, ids: Tensor, terms: Tensor) -> None:
    """Adds `terms` in the columns of those `ids` that are in the block."""
    column, here = _locate(grad, start, ids)
    grad.scatter_add_(1, column, terms * here)


def _locate(values: Tensor, start: int, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each id, a column of the block and whether it is that id's."""
    column = ids - start
    clamped = column.clamp(0, values.shape[1] - 1)
    return clamped, clamped == column


def passes_for(states: Tensor) -> ModuleType:
    """Returns the module whose `add_sums` and `gradient` serve the device of `states`."""
    if fused.can_be_fused(states):
        return checked_kernels(states.device)
    return sys.modules[__name__]


@functools.cache
def checked_kernels(device: torch.device) -> ModuleType:
    """Returns Triton's kernels, once they have agreed with torch on this device."""
    in_torch = sys.modules[__name__]

    def agree() -> bool:
        from tim_plugin.align import triton_head

        return torch.allclose(_probe(triton_head, device), _probe(in_torch, device), rtol=1e-4, atol=1e-6)

    if fused.passes(f"The float32 head's sums on {device}", agree):
        return sys.modules["tim_plugin.align.triton_head"]
    return in_torch


def _probe(passes: ModuleType, device: torch.device) -> Tensor:
    rows, columns = _PROBE
    values = torch.arange(rows * columns, dtype=torch.float32, device=device).sin().view(_PROBE)
    factor = torch.linspace(1, 2, rows, dtype=torch.float32, device=device)[:, None]
    token = torch.arange(rows, device=device)[:, None] * columns
    chosen = torch.zeros_like(factor)
    sums = values.new_empty(3, rows)
    passes.add_sums(values.clone(), 1, factor, token, chosen, sums)
    grad = passes.gradient(values, 1, factor, 2 * factor, factor, -factor, token, factor, torch.float32)
    return torch.cat([chosen, sums.T, grad], 1)
