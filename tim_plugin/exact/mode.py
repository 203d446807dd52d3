"""Sends the torch functions that a model calls to the batch-invariant kernels."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tim_plugin.align.head import fp32_linear
from tim_plugin.errors import TimError
from tim_plugin.exact import kernels

_state = threading.local()


@contextmanager
def exact_kernels() -> Iterator[None]:
    """On this thread, and without autocast: a trainer runs under it and an engine does not."""
    if getattr(_state, "active", False):
        yield
        return
    autocast = [device for device in kernels.BACKENDS if torch.is_autocast_enabled(device)]
    _state.active = True
    try:
        for device in autocast:
            torch.set_autocast_enabled(device, False)
        with _Redirect():
            yield
    finally:
        _state.active = False
        for device in autocast:
            torch.set_autocast_enabled(device, True)


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        replacement = _REPLACEMENTS.get(func)
        if replacement is not None and not (args and isinstance(args[0], Tensor) and not args[0].is_floating_point()):
            result = replacement(*args, **(kwargs or {}))
            if result is not None:  # None declines a call that is not about one token, as in an auxiliary loss
                return result
        return func(*args, **(kwargs or {}))


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise TimError(f"the model calls {name}, for which exact mode has no batch-invariant kernel. Switch exact mode off")


def _is_last(x: Tensor, dim: Any) -> bool:
    return x.dim() > 1 and dim in (-1, x.dim() - 1, (-1,), [-1])


def _matmul(input: Tensor, other: Tensor) -> Tensor | None:
    if other.dim() == 2:
        return kernels.linear(input, other.T)
    if min(input.dim(), other.dim()) > 1 and input.shape[-1] == 1:  # rotary angles: an outer product has no sum
        return input * other
    return _refuse("a batched matmul")  # type: ignore[func-returns-value]


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor:
    if scales or input.dim() != 1:
        _refuse("addmm with scales or a matrix to add")
    return kernels.linear(mat1, mat2.T, input)


def _reduce(mean: bool, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    if not _is_last(input, dim):
        return None
    total = kernels.row_sum(input)
    total = (total / input.shape[-1] if mean else total).to(options.get("dtype") or input.dtype)
    return total[..., None] if keepdim or options.get("keepdims") else total


def _softmax(log: bool, input: Tensor, dim: Any = None, dtype: Any = None, **_: Any) -> Tensor | None:
    return kernels.softmax(input, log).to(dtype or input.dtype) if _is_last(input, dim) else None


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Tied experts are common in bf16, and only a stable sort promises the same one each time."""
    indices = input.detach().sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k).contiguous()
    return torch.return_types.topk((input.gather(dim, indices), indices))


def _layer_norm(input: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    if len(shape) != 1:
        _refuse("layer_norm over several dimensions")
    return kernels.norm(input, weight, bias, eps, centred=True)


def _rms_norm(input: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    if len(shape) != 1:
        _refuse("rms_norm over several dimensions")
    return kernels.norm(input, weight, None, torch.finfo(input.dtype).eps if eps is None else eps, centred=False)


def _pointwise(name: str, input: Tensor, inplace: bool = False, approximate: str = "none") -> Tensor:
    return kernels.pointwise(input, "gelu_tanh" if approximate == "tanh" else name)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "linear": lambda input, weight, bias=None: kernels.linear(input, weight, bias),
    "addmm": _addmm,
    "topk": _topk,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "sum": functools.partial(_reduce, False),
    "mean": functools.partial(_reduce, True),
    "softmax": functools.partial(_softmax, False),
    "log_softmax": functools.partial(_softmax, True),
    **dict.fromkeys(("matmul", "__matmul__", "mm"), _matmul),
    **{name: functools.partial(_pointwise, name) for name in kernels.POINTWISE},
    **{
        name: functools.partial(_refuse, name)
        for name in ("bmm", "baddbmm", "einsum", "conv1d", "scaled_dot_product_attention")
    },
}
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    getattr(owner, name): replacement
    for name, replacement in _BY_NAME.items()
    for owner in (torch, Tensor, functional)
    if hasattr(owner, name)
}
_REPLACEMENTS[fp32_linear] = functools.partial(kernels.linear, dtype=torch.float32)
