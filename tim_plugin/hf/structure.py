"""Finds the parts of a Hugging Face model, under PEFT's and FSDP's wrappers."""

import re

from torch import nn

from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model

_WRAPPER = re.compile(r"(^|\.)_(fsdp|checkpoint)_wrapped_module|(^|\.)_orig_mod")


def plain_name(name: str) -> str:
    """Returns the name of a module or a tensor, without FSDP's and the compiler's wrappers."""
    return _WRAPPER.sub("", name).lstrip(".")


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules by their plain names. The wrappers are left out."""
    return {plain_name(name): module for name, module in model.named_modules()}


def inside_fsdp(module: nn.Module) -> nn.Module:
    return module._modules.get("_fsdp_wrapped_module") or module


def is_whole_model(cls: type) -> bool:
    return hasattr(cls, "config_class") and hasattr(cls, "get_input_embeddings")


def whole_models(model: Model) -> list[Model]:
    """Returns the model with its head, then the one without, from under PEFT's and FSDP's wrappers."""
    if not isinstance(model, nn.Module):
        return []
    if is_whole_model(type(model)):
        if model.base_model is model:
            return [model]
        return [model, *whole_models(model.base_model)]
    return next(filter(None, map(whole_models, model.children())), [])


def is_packed_experts(module: nn.Module) -> bool:
    return "has_gate" in vars(module)


def find_head(model: Model) -> nn.Module:
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()
    else:
        head = None
    if head is None:
        raise TimError(f"{type(model).__name__} has no output head; fp32_lm_head needs a causal language model")
    return head


def stop_ids(*configs: object) -> frozenset[int]:
    """Returns the end-of-sequence ids named by any of a model's configs."""
    found: set[int] = set()
    for config in configs:
        ids = getattr(config, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or ())
    return frozenset(found)


def media_ids(config: object) -> frozenset[int]:
    """Returns the ids that stand for a part of an image, a video or a sound."""
    ids = (
        getattr(config, f"{kind}_token_{end}", None) for kind in ("image", "video", "audio") for end in ("id", "index")
    )
    return frozenset(filter(None, ids))


def special_ids(config: object) -> list[int]:
    """Returns the ids that a model's config has for padding, for the end of a sequence and for its start."""
    ids = [getattr(config, "pad_token_id", None), *sorted(stop_ids(config)), getattr(config, "bos_token_id", None)]
    return [
        token for token in dict.fromkeys(ids) if token is not None and 0 <= token < getattr(config, "vocab_size", 0)
    ]
