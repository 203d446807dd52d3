"""Sends the torch functions that a model calls to the batch-invariant kernels."""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tim_plugin.align.head import fp32_linear
from tim_plugin.errors import TimError
from tim_plugin.exact import kernels

_state = threading.local()
# The words in the names of torch's functions that add or multiply many values up, in an order that the batch may set.
# Scatters are left out: experts write each token once, and auxiliary losses count with them.
_ADDS_UP = re.compile(
    r"(^|[_.])("
    r"[a-z]*mm|(add)?mv|[ri]?matmul|(bi)?linear|v?dot|tensordot|einsum|inner"
    r"|(nan|cum)?sum|(nan)?mean|(cum)?prod|log(cum)?sumexp|softm(ax|in)|var|std|cov|corrcoef|trace|trapezoid|trapz"
    r"|(re)?norm|normalize|[cp]?dist|distance|similarity|attention|bag|conv|convolution|(avg|lp)_pool|rnn|gru|lstm"
    r"|interpolate|grid|fold|fft|i?stft|linalg|matrix|(log|slog)?det|p?inverse|solve|cholesky"
    r"|lu|(org|orm)?qr|geqrf|svd"
    r")(\dd)?([_.]|$)"
)
_LOSS = re.compile(r"_loss|cross_entropy|kl_div")


@contextmanager
def exact_kernels() -> Iterator[None]:
    """This applies on this thread, and without autocast: a trainer runs under it and an engine does not."""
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


@contextmanager
def stock_kernels() -> Iterator[None]:
    """Use this inside `exact_kernels`, for work on which no log-prob depends."""
    before = getattr(_state, "suspended", False)
    _state.suspended = True
    try:
        yield
    finally:
        _state.suspended = before


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        replacement = _replacement(func)
        if replacement is not None and getattr(_state, "suspended", False):
            replacement = None
        if replacement is not None and (any(map(_is_float, args)) or any(map(_is_float, tree_leaves((args, kwargs))))):
            result = replacement(*args, **kwargs)
            if result is not None:  # None leaves the call to torch
                return result
        return func(*args, **kwargs)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


@functools.cache
def _replacement(func: Callable[..., Tensor]) -> Callable[..., object] | None:
    name = getattr(func, "__name__", "")
    if func in _REPLACEMENTS:
        return _REPLACEMENTS[func]
    if _LOSS.search(name):
        return functools.partial(_loss, func)
    return functools.partial(_refuse, name) if _ADDS_UP.search(name) else None


def _refuse(name: str, /, *_: object, **__: object) -> NoReturn:
    raise TimError(f"the model calls {name}, for which exact mode has no batch-invariant kernel. Switch exact mode off")


def _loss(func: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Tensor:
    """One number for the whole batch is no token's log-prob."""
    loss = func(*args, **kwargs)
    return _refuse(f"{func.__name__} for each token") if loss.dim() else loss


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    if other.dim() == 2:
        return kernels.linear(input, other.T)
    if min(input.dim(), other.dim()) > 1 and input.shape[-1] == 1:  # rotary angles: an outer product has no sum
        return input * other
    _refuse("a batched matmul")


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: float) -> Tensor:
    if scales or input.dim() != 1:
        _refuse("addmm with scales or a matrix to add")
    return kernels.linear(mat1, mat2.T, input)


def _reduce(
    mean: bool, input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False, **options: Any
) -> Tensor | None:
    dim = options.get("axis", dim)
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    if not dims or not input.dim():  # one number for the whole batch, as in an auxiliary loss
        return None
    dims = sorted(axis % input.dim() for axis in dims)
    rows = input.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    total = kernels.row_sum(rows)
    total = (total / rows.shape[-1] if mean else total).to(options.get("dtype") or input.dtype)
    if keepdim or options.get("keepdims"):
        return total.view([1 if index in dims else size for index, size in enumerate(input.shape)])
    return total


def _softmax(log: bool, input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, **_: int) -> Tensor:
    if dim is None:
        _refuse("softmax without a dimension")
    return kernels.softmax(input.transpose(dim, -1), log).transpose(dim, -1).to(dtype or input.dtype)


def _cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor | None:
    """torch's CPU kernel already adds along each row in order."""
    if input.is_cpu:
        return None
    return kernels.running_sum(input.to(dtype or input.dtype).transpose(dim, -1)).transpose(dim, -1)


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    """Tied experts are common in bf16, and only a stable sort promises the same one each time."""
    indices = input.detach().sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k).contiguous()
    return torch.return_types.topk((input.gather(dim, indices), indices))


def _layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    if len(shape) != 1:
        _refuse("layer_norm over several dimensions")
    return kernels.norm(input, weight, bias, eps, centred=True)


def _rms_norm(input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if len(shape) != 1:
        _refuse("rms_norm over several dimensions")
    return kernels.norm(input, weight, None, torch.finfo(input.dtype).eps if eps is None else eps, centred=False)


def _pointwise(name: str, input: Tensor, inplace: bool = False, approximate: str = "none") -> Tensor:
    return kernels.pointwise(input, "gelu_tanh" if approximate == "tanh" else name)


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = input * beta
    return input.where(scaled > threshold, kernels.pointwise(scaled, "softplus") / beta)


_BY_NAME: dict[str, Callable[..., object]] = {
    "linear": lambda input, weight, bias=None: kernels.linear(input, weight, bias),
    "addmm": _addmm,
    "cumsum": _cumsum,
    "topk": _topk,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "sum": functools.partial(_reduce, False),
    "mean": functools.partial(_reduce, True),
    "softmax": functools.partial(_softmax, False),
    "log_softmax": functools.partial(_softmax, True),
    **dict.fromkeys(("matmul", "__matmul__", "mm"), _matmul),
    **{name: functools.partial(_pointwise, name) for name in kernels.POINTWISE},
    "softplus": _softplus,
}
_REPLACEMENTS: dict[object, Callable[..., object]] = {
    getattr(owner, name): replacement
    for name, replacement in _BY_NAME.items()
    for owner in (torch, Tensor, functional)
    if hasattr(owner, name)
}
_REPLACEMENTS[fp32_linear] = functools.partial(kernels.linear, dtype=torch.float32)
