"""Dropout, which no rollout can reproduce."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tim_plugin.hf.types import ModelConfig

# The two exceptions belong to heads that a language model does not have.
_RANDOM = re.compile(r"(?<!classifier_)(?<!summary_first_)dropout|pdrop|layerdrop|jitter")


def dropout_settings(config: ModelConfig) -> list[str]:
    """The keys of `config` that make a forward pass random in training."""
    return [key for key, value in config.to_dict().items() if _RANDOM.search(key) and value]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
