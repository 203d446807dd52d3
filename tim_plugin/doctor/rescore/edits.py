"""Ways to run a Hugging Face model differently for a while. Each leaves it as it was."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin.hf.types import Model

# Given a layer's index and its keys and values, returns those that attention uses.
CacheEdit = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
_LAYER = re.compile(r"\.(\d+)\.")


def layer_of(name: str) -> int | None:
    """Returns the index in a weight's name."""
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def kind_of(name: str) -> str:
    """Returns a weight's name, with a star for its layer."""
    return _LAYER.sub(".*.", name, count=1)


def weights_of(model: Model) -> dict[str, Tensor]:
    """A tied weight is under each of its names."""
    return dict(model.named_parameters(remove_duplicate=False))


def attention_modules(model: Model) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("Attention")]


@contextmanager
def replaced(tensors: Iterable[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside, each of a model's `tensors` holds its changed values."""
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, values in originals:
            tensor.data = change(values)
        yield
    finally:
        for tensor, values in originals:
            tensor.data = values


@contextmanager
def edited_weights(model: Model, edit: Callable[[str, Tensor], Tensor | None]) -> Iterator[None]:
    """`edit` takes a weight's name and values, and returns others or None. It can tell tied weights apart."""
    with ExitStack() as stack:
        for name, weight in weights_of(model).items():
            values = edit(name, weight.data)
            if values is not None:
                owner, _, key = name.rpartition(".")
                parameters = model.get_submodule(owner)._parameters
                stack.callback(parameters.__setitem__, key, weight)
                parameters[key] = nn.Parameter(values.to(weight.device).contiguous(), requires_grad=False)
        yield


@contextmanager
def edited_outputs(modules: Iterable[nn.Module], edit: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> Iterator[None]:
    """`edit` takes a module, its input and its output, and returns another output."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        given: Any = args[0] if args else kwargs.get("hidden_states")
        if isinstance(output, tuple):
            return edit(module, given, output[0]), *output[1:]
        return edit(module, given, output)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


@contextmanager
def edited_attention(model: Model, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """`edit` takes the keys that each query may attend to, bool [rows or 1, 1, queries, keys], and returns others."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        hidden = args[0] if args else kwargs["hidden_states"]
        mask = kwargs["attention_mask"]
        if mask is None:
            allowed = torch.ones(1, 1, hidden.shape[1], hidden.shape[1], dtype=torch.bool, device=model.device).tril()
        else:
            allowed = (mask if mask.dtype == torch.bool else mask == 0).to(model.device)
        bias = torch.where(edit(allowed), 0.0, torch.finfo(hidden.dtype).min).to(hidden)
        return args, kwargs | {"attention_mask": bias}

    with ExitStack() as stack:
        for module in attention_modules(model):
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def editing_cache(model: Model, edit: CacheEdit) -> object:
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config)
    update = cache.update

    def edited(keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        return update(*edit(layer, keys, values), layer, *args, **kwargs)

    cache.update = edited
    return cache
