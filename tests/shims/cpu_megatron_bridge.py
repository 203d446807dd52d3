"""Lets Megatron-Bridge be imported with no Transformer Engine. Its LoRA derives classes from that package's."""

import sys
import types
import typing

import typing_extensions
from torch import nn


def install(_first_module_of_bridge):
    typing.override = typing_extensions.override  # all that Bridge needs of Python 3.12
    import megatron.training  # noqa: F401 (has to find Transformer Engine missing, as Megatron-Core has)

    layers = types.ModuleType("transformer_engine.pytorch")
    layers.Linear = layers.GroupedLinear = layers.LayerNormLinear = type("Absent", (nn.Module,), {})
    layers.ops = types.SimpleNamespace(Sequential=nn.Sequential)
    package = types.ModuleType("transformer_engine")
    package.pytorch = layers
    sys.modules |= {module.__name__: module for module in (package, layers)}
