"""Replaces a method on one module for a while, and leaves its class alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def shadowed(module: nn.Module, method: str, replacement: object) -> Iterator[None]:
    attributes = vars(module)
    previous, attributes[method] = attributes.get(method), replacement
    try:
        yield
    finally:
        del attributes[method]
        if previous is not None:
            attributes[method] = previous
