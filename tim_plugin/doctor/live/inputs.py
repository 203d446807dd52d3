"""Checks what a framework feeds a Hugging Face model for one row, and can put plain inputs in its place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin.doctor.live.sides import FedInput


@contextmanager
def plain_inputs(backbone: nn.Module, row: Tensor, hidden_ids: tuple[int, ...]) -> Iterator[list[set[FedInput]]]:
    """Inside, positions count from 0, and the mask hides only `hidden_ids`.

    Yields, for each pass whose ids could be seen, which of the framework's own inputs were not those of `row`.
    """
    passes: list[set[FedInput]] = []

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        ids = args[0] if args else kwargs.get("input_ids")
        if not isinstance(ids, Tensor) or ids.dim() != 2:
            return None
        if not ids[0, : len(row)].cpu().equal(row):
            passes.append({"ids"})
            return None
        passes.append(set())
        counted = torch.arange(ids.shape[1], device=ids.device)
        mask = kwargs.get("attention_mask")
        positions = kwargs.get("position_ids")
        if isinstance(mask, Tensor) and not _shows_all(mask, len(row)):
            passes[-1].add("mask")
        if isinstance(positions, Tensor) and (positions != counted)[..., : len(row)].any():
            passes[-1].add("positions")
            kwargs = kwargs | {"position_ids": counted.expand(positions.shape)}
        if hidden_ids or "mask" in passes[-1]:
            kwargs = kwargs | {"attention_mask": torch.isin(ids, ids.new_tensor(hidden_ids), invert=True).long()}
        return args, kwargs

    with backbone.register_forward_pre_hook(hook, with_kwargs=True):
        yield passes


def _shows_all(mask: Tensor, length: int) -> bool:
    """A mask of four dimensions has to be the causal one."""
    if mask.dim() == 2:
        return bool(mask[0, :length].all())
    allowed = mask if mask.dtype == torch.bool else mask == 0
    own = allowed[0, 0, :length, :length]
    return own.equal(torch.ones_like(own).tril())
