"""Changes modules for a while, and leaves their classes alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

# What alignment and exact mode set on a module.
_REPLACED = ("forward", "_old_forward", "config")


@contextmanager
def shadowed(module: object, method: str, replacement: object) -> Iterator[None]:
    attributes = vars(module)
    previous = attributes.get(method)
    attributes[method] = replacement
    try:
        yield
    finally:
        del attributes[method]
        if previous is not None:
            attributes[method] = previous


@contextmanager
def undone_by(undo: ExitStack, model: nn.Module) -> Iterator[None]:
    """Closing `undo` takes back the methods, configs and pre-hooks that this block gives `model`, even if it raises."""
    before = [(module, dict(vars(module)), set(module._forward_pre_hooks)) for module in model.modules()]
    try:
        yield
    finally:
        for module, attributes, hooks in before:
            for name in _REPLACED:
                if name not in attributes and name in vars(module):
                    undo.callback(vars(module).pop, name)
                elif vars(module).get(name) is not attributes.get(name):
                    undo.callback(vars(module).__setitem__, name, attributes[name])
            for hook in module._forward_pre_hooks.keys() - hooks:
                undo.callback(module._forward_pre_hooks.pop, hook)
