"""Finds the parts of a Hugging Face model, under PEFT's and FSDP's wrappers."""

from typing import Any

from torch import nn

from tim_plugin.errors import TimError


def whole_models(model: Any) -> list[Any]:
    """Under PEFT's and FSDP's wrappers: the model with its head, then the one without."""
    if not isinstance(model, nn.Module):
        return []
    if hasattr(type(model), "config_class") and hasattr(type(model), "get_input_embeddings"):
        return [model] if model.base_model is model else [model, *whole_models(model.base_model)]
    return next(filter(None, map(whole_models, model.children())), [])


def is_packed_experts(module: nn.Module) -> bool:
    return "has_gate" in vars(module)


def find_head(model: Any) -> nn.Module:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None:
        raise TimError(f"{type(model).__name__} has no output head; fp32_lm_head needs a causal language model")
    return head


def stop_ids(*configs: Any) -> frozenset[int]:
    """The end-of-sequence ids named by any of a model's configs."""
    found: set[int] = set()
    for config in configs:
        ids = getattr(config, "eos_token_id", None)
        found.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
    return frozenset(found)
