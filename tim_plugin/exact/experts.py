"""Mixture-of-experts layers on the grouped matmul. Shapes are static, and nothing waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tim_plugin.exact import kernels


def mix(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, activate: Callable[[Tensor], Tensor], down: Tensor
) -> Tensor:
    """Σ weights[t, j] · expert chosen[t, j] of x[t], added in the router's order, where a scatter would have none."""
    tokens, top_k = chosen.shape
    experts, order = chosen.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(len(up) + 1, device=x.device))
    hidden = activate(kernels.linear(x.index_select(0, order // top_k), up, offsets=offsets))
    outputs = kernels.linear(hidden, down, offsets=offsets)
    places = order.argsort().view(tokens, top_k).T.flatten()
    terms = outputs.index_select(0, places).view(top_k, tokens, -1) * weights.T[..., None].to(x.dtype)
    first, *others = terms.unbind()
    return sum(others, first.float()).to(x.dtype)


def packed_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward of transformers' standard experts module."""
    up, activate = (module.gate_up_proj, module._apply_gate) if module.has_gate else (module.up_proj, module.act_fn)
    up, down = (up.mT, module.down_proj.mT) if module.is_transposed else (up, module.down_proj)
    return mix(hidden_states, top_k_index, top_k_weights, up, activate, down)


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
    return mix(x, chosen, weights, module.input_linear.weight, activate, module.output_linear.weight).view_as(
        layer_input
    )
