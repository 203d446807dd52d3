"""Whether a Hugging Face model still runs transformers' own code."""

import inspect
from collections.abc import Iterator

from torch import nn

_KNOWN = ("transformers", "torch", "accelerate", "peft", "tim_plugin", "tim_adapters", "builtins", "typing")


def foreign_code(model: nn.Module) -> list[str]:
    """Returns the functions from other packages that its modules run: as their forward pass, from it, or as hooks."""
    found = (getattr(function, "func", function) for module in model.modules() for function in _run_by(module))
    names = ((getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")) for function in found)
    return sorted({f"{module}.{name}" for module, name in names if module.partition(".")[0] not in _KNOWN})


def _run_by(module: nn.Module) -> Iterator[object]:
    yield from (module.forward, *module._forward_hooks.values(), *module._forward_pre_hooks.values())
    forward = inspect.unwrap(type(module).forward)
    if inspect.isfunction(forward):
        yield from filter(inspect.isfunction, map(forward.__globals__.get, forward.__code__.co_names))
