"""The float32 output head: the same low-precision operands as before, multiplied into float32 logits."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin.align.products import (
    LOW_PRECISION,
    add_product,
    as_factor,
    has_mixed_mm,
    matmul32,
    require_tensor_cores,
    vocabulary_blocks,
    without_autocast,
)
from tim_plugin.errors import TimError
from tim_plugin.hf.structure import find_head

# The backward pass takes this many rows of the vocabulary at a time, to bound the float32 gradient that it holds.
_BACKWARD_ROWS = 2**14


def use_fp32_lm_head(model: nn.Module) -> None:
    """Make `model`'s output projection give float32 logits, in place. No parameter is copied, cast or renamed."""
    for layer in _projections(find_head(model), model):
        # accelerate's device_map wraps `forward`, and keeps the one that it calls under this name.
        slot = "_old_forward" if "_old_forward" in vars(layer) else "forward"
        current = vars(layer).get(slot)
        if getattr(current, "func", None) is _forward:
            continue
        if current is not None and getattr(current, "__func__", None) is not nn.Linear.forward:
            raise TimError(
                f"another library has replaced the forward of {type(model).__name__}'s output head. "
                "Switch that or fp32_lm_head off"
            )
        vars(layer)[slot] = functools.partial(_forward, layer)  # a partial follows deepcopy and pickle


def _projections(head: Any, model: nn.Module) -> list[nn.Linear]:
    """Returns the linear layers under PEFT's wrappers. LoRA adds its update to their output, in their output's type."""
    for inner in ("_fsdp_wrapped_module", "base_layer"):
        if inner in head._modules:
            return _projections(head._modules[inner], model)
    if "modules_to_save" in head._modules:
        return [
            layer
            for copy in (head.original_module, *head.modules_to_save.values())
            for layer in _projections(copy, model)
        ]
    if type(head).forward is not nn.Linear.forward:
        raise TimError(
            f"the output head of {type(model).__name__} is a {type(head).__name__}; fp32_lm_head needs a plain "
            "nn.Linear. Leave the head unquantised, or switch fp32_lm_head off"
        )
    return [head]


def _forward(layer: nn.Linear, hidden_states: Tensor) -> Tensor:
    return fp32_linear(hidden_states, layer.weight, layer.bias)


def fp32_linear(hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` without the rounding of its result."""
    if torch.overrides.has_torch_function((hidden_states, weight)):  # so that exact mode can take the call
        return torch.overrides.handle_torch_function(fp32_linear, (hidden_states, weight), hidden_states, weight, bias)
    hidden_states, weight, bias = operands(hidden_states, weight, bias)
    with without_autocast(weight.device):
        if weight.dtype not in LOW_PRECISION:
            return nn.functional.linear(hidden_states, weight, bias)
        logits = _Project.apply(hidden_states, weight)
        return logits if bias is None else logits.add_(bias)


def operands(hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the values that a stock head multiplies. Under autocast, a float32 master weight is rounded: the engine
    holds only that rounded copy, and using more of its bits would be a new mismatch.
    """
    device = weight.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else weight.dtype
    return hidden_states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


class _Project(torch.autograd.Function):
    """`torch.mm(out_dtype=)` has no derivative, and autograd on widened operands would keep a float32 weight."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden_states, weight)
        # Not a view, so that callers may scale the logits in place.
        logits = hidden_states.new_empty((*hidden_states.shape[:-1], len(weight)), dtype=torch.float32)
        flat = hidden_states.reshape(-1, weight.shape[1])
        rows = logits.view(-1, len(weight))
        if has_mixed_mm(weight.device, weight.dtype):
            torch.mm(flat, weight.T, out_dtype=torch.float32, out=rows)
        else:
            flat = flat.float()
            for block in vocabulary_blocks(weight):
                rows[:, block] = flat @ weight[block].float().T
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden_states, weight = ctx.saved_tensors
        require_tensor_cores(weight)
        flat = as_factor(hidden_states.reshape(-1, weight.shape[1]), weight)
        grad = grad.reshape(-1, len(weight))
        if ctx.needs_input_grad[0]:
            grad_hidden = torch.zeros_like(flat, dtype=torch.float32)
        else:
            grad_hidden = None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        with without_autocast(weight.device):
            for block in vocabulary_blocks(weight, _BACKWARD_ROWS):
                columns = as_factor(grad[:, block], weight)
                if grad_hidden is not None:
                    add_product(grad_hidden, columns, as_factor(weight[block], weight))
                if grad_weight is not None:
                    grad_weight[block] = matmul32(columns.T, flat)
        return None if grad_hidden is None else grad_hidden.to(weight.dtype).view(hidden_states.shape), grad_weight
