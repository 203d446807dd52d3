"""What vLLM's and SGLang's modules say of how they hold their tensors. A module that says nothing gets the default."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tim_plugin.guard.weights.entries import Mark

# vLLM's MoE backends that take the up projection ahead of the gate have this in their names.
_UP_FIRST_BACKEND = "FLASHINFER"
# Latent attention's copies of `kv_b_proj`: whether each has the values' rows, and whether it has each head's turned.
_LATENT_COPIES = {"w_kc": (False, False), "W_UK_T": (False, False), "w_vc": (True, True), "W_UV": (True, True)}


class Derivation(NamedTuple):
    # A parameter, from the module on.
    source: str
    mark: Mark


class Formula(NamedTuple):
    source: str
    values: Tensor
    # Whether no version of an engine departs from it. Only then can it show a copy outdated by itself.
    is_certain: bool = False

    def fits(self, copy: Tensor) -> bool:
        return copy.shape == self.values.shape and copy.device == self.values.device


def segments(module: Any) -> tuple[int, ...]:
    return tuple(vars(module).get("output_partition_sizes") or ())


def local_experts(module: Any) -> Sequence[int] | Tensor:
    """They follow from vLLM's map, SGLang's even split, or the range that exact mode gives a rank."""
    if held := vars(module).get("held_experts"):
        return held
    if isinstance(places := getattr(module, "_expert_map", None), Tensor):
        return places
    if getattr(module, "moe_ep_size", 1) > 1 and hasattr(module, "num_local_experts"):
        count = getattr(module, "_num_local_routed", module.num_local_experts)
        return range(module.moe_ep_rank * count, (module.moe_ep_rank + 1) * count)
    return ()


def expert_order(module: Any, name: str) -> Mark:
    """Returns the order in which the module's kernel reads the halves of `w13_weight` and of its scales."""
    if name == "gate_up_proj" and "expert_share" in vars(module):  # exact mode's
        return Mark.GATE_FIRST
    if not name.startswith("w13") or (method := getattr(module, "quant_method", None)) is None:
        return Mark.NONE
    method = getattr(method, "old_quant_method", method)  # vLLM wraps it for an all-to-all backend
    backend = getattr(method, "unquantized_backend", None) or getattr(method, "fp8_backend", None)
    if backend is not None:
        if _UP_FIRST_BACKEND in getattr(backend, "name", str(backend)).upper():
            return Mark.UP_FIRST
        return Mark.GATE_FIRST
    if getattr(method, "load_up_proj_weight_first", False) or getattr(module, "use_flashinfer_trtllm_moe", False):
        return Mark.UP_FIRST
    if hasattr(method, "load_up_proj_weight_first"):
        return Mark.GATE_FIRST
    return Mark.NONE


def used_part(module: Any, name: str, values: Tensor) -> Tensor:
    """Returns a view of a parameter, as the trainer would hold this rank's share."""
    if name == "attn_sink" and values.shape == (getattr(module, "padded_heads", None),):
        # The output of the other heads is discarded, so dummy weights and a sleep may leave anything there.
        return values[: getattr(module, "n_local_heads", None)]
    if name in ("w13_weight", "w2_weight") and values.dim() == 3 and getattr(module, "use_triton_kernels", False):
        return values.mT
    if values.dim() == 3 and "expert_share" in vars(module) and vars(module).get("is_transposed"):
        return values.mT
    return values


def derivation(module: Any, name: str, values: Tensor) -> Derivation | None:
    """This covers the copies whose formulas are known."""
    if (known := formula(module, name, values)) is None:
        return None
    if known.fits(values) and torch.equal(values, known.values.to(values.dtype)):
        return Derivation(known.source, Mark.CURRENT)
    return Derivation(known.source, Mark.OUTDATED if known.is_certain else Mark.NONE)


def formula(module: Any, name: str, values: Tensor) -> Formula | None:
    """Returns what the module's copy of this name should hold."""
    weight = module._parameters.get("weight")
    if name == "_weight_fp32" and weight is not None and hasattr(module, "e_score_correction_bias"):
        return Formula("weight", weight.detach(), is_certain=True)
    if name == "_combined_gate_weight" and getattr(module, "shared_expert_gate", None) is not None:
        routers = torch.cat([module.gate.weight, module.shared_expert_gate.weight])
        return Formula("gate.weight", routers.detach(), is_certain=True)
    if name == "gemma_weight" and weight is not None:
        return Formula("weight", weight.detach() + 1)
    if name in _LATENT_COPIES and hasattr(getattr(module, "kv_b_proj", None), "weight"):
        return Formula("kv_b_proj.weight", _latent_copy(values, module.kv_b_proj.weight, *_LATENT_COPIES[name]))
    return None


def _latent_copy(values: Tensor, weight: Tensor, is_of_values: bool, is_turned: bool) -> Tensor:
    """The result is empty where the copy is not a plain part of the weight."""
    if values.dim() != 3 or values.dtype != weight.dtype or weight.dim() != 2 or len(weight) % len(values):
        return torch.empty(0)
    heads, rows, _ = (values.mT if is_turned else values).shape
    by_head = weight.detach().unflatten(0, (heads, -1))
    part = by_head[:, -rows:] if is_of_values else by_head[:, :rows]
    return part.mT if is_turned else part
