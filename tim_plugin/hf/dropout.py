"""Dropout, which no rollout can reproduce."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tim_plugin.hf.types import ModelConfig

# The two exceptions belong to heads that a language model does not have.
_RANDOM = re.compile(r"(?<!classifier_)(?<!summary_first_)dropout|pdrop|layerdrop|jitter")


def dropout_rates(config: ModelConfig) -> dict[str, float]:
    """The settings of `config` that can make a forward pass random in training."""
    return {key: value for key, value in config.to_dict().items() if _RANDOM.search(key) and value is not None}


def dropout_settings(config: ModelConfig) -> list[str]:
    """The keys of those that do."""
    return [key for key, rate in dropout_rates(config).items() if rate]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
