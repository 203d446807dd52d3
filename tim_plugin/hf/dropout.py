"""Dropout, which no rollout can reproduce."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tim_plugin.hf.types import ModelConfig

# The two exceptions belong to heads that a language model does not have.
_RANDOM = re.compile(r"(?<!classifier_)(?<!summary_first_)dropout|pdrop|layerdrop|jitter")


def dropout_rates(config: ModelConfig) -> dict[str, float]:
    """Returns the settings of `config` that can make a forward pass random in training."""
    return {key: value for key, value in config.to_dict().items() if _RANDOM.search(key) and value is not None}


def dropout_settings(config: ModelConfig) -> list[str]:
    """Returns the keys of those that do."""
    return [key for key, rate in dropout_rates(config).items() if rate]


def random_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that draw random numbers in training mode: in transformers, PEFT or Megatron."""

    def is_random(module: nn.Module) -> bool:
        if "Dropout" in type(module).__name__:
            return bool(getattr(module, "p", 0))
        if type(module).__name__.endswith("Router") and getattr(module, "config", None):
            return bool(getattr(module.config, "moe_input_jitter_eps", None))
        return any(_RANDOM.search(key) and isinstance(value, float) and value for key, value in vars(module).items())

    return list(filter(is_random, model.modules()))


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
