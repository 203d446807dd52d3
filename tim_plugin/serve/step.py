"""Runs a model on an engine's step: the tokens of many sequences in one row, with attention over a cache."""

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from tim_plugin.exact.deltanet import engine_states
from tim_plugin.exact.model import attention_options, token_rows
from tim_plugin.exact.recurrence import States
from tim_plugin.hf.types import Model

_PAGED = "tim_paged"


class Attention(NamedTuple):
    """One layer's call. The queries, keys and values are [tokens, heads, width]."""

    layer: nn.Module
    queries: Tensor
    keys: Tensor
    values: Tensor
    window: int | None
    scale: float
    options: dict[str, Any]  # for `kernels.attention`


class Step(Protocol):
    def attend(self, call: Attention) -> Tensor:
        """Add the keys and values to the cache, and attend to it. The result is [tokens, heads, width]."""

    def states(self, layer: nn.Module) -> States:
        """Returns where a recurrent layer's states lie. Only a hybrid asks."""


_current: ContextVar[Step] = ContextVar("tim_step")


def run_step(model: Model, step: Step, ids: Tensor, positions: Tensor, **inputs: object) -> Any:
    """Returns the output of `model`, which may be one without its head, for a batch of one row."""
    _register()
    config = model.config.get_text_config()
    previous = config._attn_implementation_internal
    token = _current.set(step)
    # The property's setter would also visit sub-configs, at every step.
    config._attn_implementation_internal = _PAGED
    try:
        # Given no mask, transformers would wait for the device to look for packed sequences.
        mask = torch.ones_like(ids[None], dtype=torch.bool)
        inputs |= {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": mask}
        with engine_states(lambda layer: step.states(layer)):
            return model(**inputs, use_cache=False)
    finally:
        config._attn_implementation_internal = previous
        _current.reset(token)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_PAGED, _attention)
    AttentionMaskInterface.register(_PAGED, _window)


def _window(local_size: int | None = None, **_: object) -> int | None:
    """The model hands each layer the mask of its kind, which is how a layer learns its window."""
    return local_size


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: int | None,
    scaling: float | None = None,
    **keywords: object,
) -> tuple[Tensor, None]:
    scale = scaling or q.shape[-1] ** -0.5
    rows = (token_rows(q), token_rows(k), token_rows(v))
    call = Attention(module, *rows, attention_mask, scale, attention_options(keywords))
    return _current.get().attend(call)[None], None
