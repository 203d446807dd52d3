"""Mixture-of-experts layers on the grouped matmul. Shapes are static, and nothing waits for the device."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tim_plugin.exact import kernels


class ExpertShare(Protocol):
    """One rank's part of a layer's experts, as the layer's `expert_share`. It is for inference only."""

    first: int  # the place of this rank's first expert among all

    def gather_hidden(self, hidden: Tensor) -> Tensor:
        """Returns the whole input rows of the down projection, from this rank's columns.

        Rows of absent experts are unset.
        """

    def merge_terms(self, terms: Tensor) -> Tensor:
        """Returns all experts' outputs, [top_k, tokens, width], from this rank's, which are 0 for the absent
        experts.
        """

    def gather_output(self, x: Tensor) -> Tensor:
        """Returns the layer's whole output, from this rank's columns."""


def mix(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Tensor,
    activate: Callable[[Tensor], Tensor],
    down: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    share: ExpertShare | None = None,
) -> Tensor:
    """Returns Σ weights[t, j] · expert chosen[t, j] of x[t], added in the router's order, where a scatter would have
    none.
    """
    tokens, top_k = chosen.shape
    first = share.first if share else 0
    experts, order = chosen.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(first, first + len(up) + 1, device=x.device))
    hidden = activate(kernels.linear(x.index_select(0, order // top_k), up, up_bias, offsets=offsets))
    if share:
        hidden = share.gather_hidden(hidden)
    outputs = kernels.linear(hidden, down, down_bias, offsets=offsets)
    places = order.argsort().view(tokens, top_k).T.flatten()
    terms = outputs.index_select(0, places).unflatten(0, (top_k, tokens))
    if share:
        absent = (chosen < first) | (chosen >= first + len(up))
        terms = share.merge_terms(terms.masked_fill_(absent.T[..., None], 0))
    head, *others = (terms * weights.T[..., None].to(x.dtype)).unbind()
    total = sum(others, head.float()).to(x.dtype)
    return share.gather_output(total) if share else total


def packed_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Replaces the forward of transformers' standard experts module."""
    name = "gate_up_proj" if module.has_gate else "up_proj"
    activate = module._apply_gate if module.has_gate else module.act_fn
    up = getattr(module, name)
    down = module.down_proj
    if module.is_transposed:
        up = up.mT
        down = down.mT
    if module.has_bias:
        biases = {"up_bias": getattr(module, f"{name}_bias"), "down_bias": module.down_proj_bias}
    else:
        biases = {}
    return mix(hidden_states, top_k_index, top_k_weights, up, activate, down, **biases, share=_share(module))


def _share(module: Any) -> ExpertShare | None:
    return getattr(module, "expert_share", None)


def granite_router(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Granite's own goes on to sort the tokens, and reads the counts back from the device."""
    logits, chosen = module.layer(hidden_states).float().topk(module.top_k, dim=1)
    return logits.softmax(-1), chosen


def granite_moe(module: Any, layer_input: Tensor) -> Tensor:
    def activate(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return module.activation(gate) * up

    x = layer_input.flatten(0, -2)
    weights, chosen = module.router(x)
    up = module.input_linear.weight
    down = module.output_linear.weight
    return mix(x, chosen, weights, up, activate, down, share=_share(module)).unflatten(0, layer_input.shape[:-1])
