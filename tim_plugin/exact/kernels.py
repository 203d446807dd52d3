"""Batch-invariant operations with gradients, on the backend of the tensor's device.

Only the forward pass decides a log-prob, so the backward pass uses torch's own kernels where one call will do.
Experts and attention, for which torch would need a call for each expert or length, have theirs in the backends.
So do norms, whose backward pass in torch takes a GPU a fifth of a training step.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tim_plugin.errors import TimError
from tim_plugin.exact.spans import Spans
from tim_plugin.hf.precision import is_emulated

BACKENDS = {"cpu": "tim_plugin.exact.backends.cpu", "cuda": "tim_plugin.exact.backends.cuda"}
# The backends number these by their place here.
POINTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
    "cos": torch.cos,
    "sin": torch.sin,
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def backend(device_type: str) -> ModuleType:
    if device_type not in BACKENDS:
        raise TimError(f"exact mode has kernels for {' and '.join(BACKENDS)}, but the model is on {device_type}")
    try:
        return importlib.import_module(BACKENDS[device_type])
    except ImportError as error:
        raise TimError(f"exact mode on a GPU needs Triton: pip install triton ({error})") from error


def backend_operands(first: Tensor, *others: Tensor | None) -> list[Any]:
    """Returns the backend, and the tensors as it takes them: contiguous, on one device, and of one type that it has."""
    kernels = backend(first.device.type)
    device = first.device
    if first.dtype not in DTYPES:
        raise TimError(f"exact mode computes in float32, bfloat16 or float16; got {first.dtype}")
    dtype = first.dtype if first.dtype in kernels.DTYPES else torch.float32
    for other in others:
        if other is not None and (other.device != device or type(other) not in (Tensor, torch.nn.Parameter)):
            raise TimError(
                f"exact mode needs plain tensors on {device}; got a {type(other).__name__} on {other.device}"
            )
        if other is not None and other.dtype != first.dtype:
            dtype = torch.float32
    return [kernels, *(None if tensor is None else tensor.to(dtype).contiguous() for tensor in (first, *others))]


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class _StockGradient(torch.autograd.Function):
    """The value of `kernel`, with the gradient of `stock`, the same function in torch's own operations."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Tensor], stock: Callable[..., Tensor], *inputs: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.stock = stock
        return kernel(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        inputs = [
            tensor.detach().requires_grad_() if need else tensor
            for tensor, need in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad():
            out = ctx.stock(*inputs)
        grads = iter(torch.autograd.grad(out, [x for x, need in zip(inputs, needed, strict=True) if need], grad))
        return None, None, *(next(grads) if need else None for need in needed)


def with_stock_gradient(kernel: Callable[..., Tensor], stock: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    if needs_gradient(*inputs):
        return _StockGradient.apply(kernel, stock, *inputs)
    return kernel(*inputs)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns x @ weightᵀ + bias, summed in float32 and rounded once to `dtype`.

    With `offsets`, `weight` is [groups, out, in], and rows offsets[g]:offsets[g + 1] of x meet `weight[g]` and
    `bias[g]`. The result's other rows are left unset.
    """
    grouped = offsets is not None
    if weight.dim() != 2 + grouped or x.shape[-1] != weight.shape[-1]:
        raise TimError(f"cannot multiply inputs shaped {list(x.shape)} by weights shaped {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise TimError(f"a bias shaped {list(bias.shape)} does not fit weights shaped {list(weight.shape)}")
    function = _Linear.apply if needs_gradient(x, weight, bias) else _linear
    return function(x, weight, bias, offsets, dtype or x.dtype)


def _is_transposed(weight: Tensor) -> bool:
    return not weight.is_contiguous() and weight.mT.is_contiguous()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    transposed = _is_transposed(weight)
    features = weight.shape[-2]
    kernels, x, weight, bias = backend_operands(x, weight.mT if transposed else weight, bias)
    out = x.new_empty((*x.shape[:-1], features), dtype=dtype if dtype in kernels.DTYPES else torch.float32)
    if out.numel():
        kernels.matmul(x.view(-1, x.shape[-1]), weight, bias, offsets, transposed, out.view(-1, features))
    return out.to(dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        return _linear(x, weight, bias, offsets, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, offsets = ctx.saved_tensors
        if offsets is None and is_emulated(x.device, x.dtype):
            dtype = torch.float32
        else:
            dtype = x.dtype
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        grad = grad.reshape(-1, grad.shape[-1]).to(dtype)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            if offsets is None:
                grad_x = grad @ weight.to(dtype)
            else:
                grad_x = _linear(grad, weight.mT, None, offsets, dtype)
        if ctx.needs_input_grad[1]:
            # In the layout of the weight, or autograd would copy it into that.
            if _is_transposed(weight):
                grad_weight = _outer(rows, grad, offsets).mT
            else:
                grad_weight = _outer(grad, rows, offsets)
        if ctx.needs_input_grad[2]:
            if offsets is None:
                grad_bias = grad.sum(0)
            else:
                grad_bias = _outer(grad, grad.new_ones(len(grad), 1), offsets)[..., 0]
        return None if grad_x is None else grad_x.view(x.shape), grad_weight, grad_bias, None, None


def _outer(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    """Returns leftᵀ @ right, or with `offsets` that of each group of rows."""
    if offsets is None:
        return left.T @ right
    kernels, left, right = backend_operands(left, right)
    out = left.new_empty(len(offsets) - 1, left.shape[1], right.shape[1])
    kernels.outer(left, right, offsets, out)
    return out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Spans,
    scale: float,
    *,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q is [queries, heads, width], and k and v [rows, shared heads, width]. A query that sees nothing gets 0.

    With `cap`, a score s becomes cap · tanh(s / cap). `sinks` has one more score for each head, which joins the
    softmax and has no value.
    """
    fits_mask = len(q) == len(spans.start) and spans.key_rows in (None, len(k)) and spans.start.device == q.device
    if not fits_mask or q.shape[1] % k.shape[1] or q.shape[2] != k.shape[2] or k.shape[:2] != v.shape[:2]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise TimError(f"queries, keys and values shaped {shapes} on {q.device} do not fit their mask")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise TimError(f"attention sinks shaped {list(sinks.shape)} do not fit {q.shape[1]} heads")
    arguments = (q, k, v, sinks, spans, float(scale), float(cap or 0))
    if needs_gradient(q, k, v, sinks):
        return _Attention.apply(*arguments)
    return _attention(*arguments)[0]


def _attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log of each softmax's denominator."""
    kernels, *operands = backend_operands(q, k, v)
    out = operands[0].new_empty((*q.shape[:2], v.shape[2]))
    log_mass = q.new_empty(q.shape[:2], dtype=torch.float32)
    if sinks is not None:
        sinks = backend_operands(log_mass, sinks)[2]
    kernels.attention(*operands, sinks, spans, scale, cap, log_mass, out)
    return out.to(q.dtype), log_mass


class _Attention(torch.autograd.Function):
    """Keeps no score: the backward pass computes them again, a tile at a time."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans, scale: float, cap: float
    ) -> Tensor:
        out, log_mass = _attention(q, k, v, sinks, spans, scale, cap)
        ctx.save_for_backward(q, k, v, sinks, out, log_mass)
        ctx.settings = (spans, scale, cap)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, log_mass = ctx.saved_tensors
        spans = ctx.settings[0]
        kernels, *tensors = backend_operands(q, k, v, out, grad)
        grad_q = torch.empty_like(tensors[0])
        by_slot = [rows.new_zeros((len(spans.slots), *rows.shape[1:]), dtype=torch.float32) for rows in (k, v)]
        kernels.attention_gradient(tensors, log_mass, *ctx.settings, [grad_q, *by_slot])
        grad_k, grad_v = (
            rows.new_zeros((len(k), *rows.shape[1:])).index_add_(0, spans.slots, rows) for rows in by_slot
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            by_query = -(sinks - log_mass).exp() * (grad.float() * out).sum(-1)
            grad_sinks = by_query.where((spans.start < spans.stop)[:, None], 0).sum(0)
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    """Returns layerNorm over the last dimension if `centred`, else RMSNorm."""
    width = x.shape[-1]
    if any(tensor is not None and tensor.shape != (width,) for tensor in (weight, bias)):
        raise TimError(f"exact mode normalises the last dimension, but the weights do not fit {list(x.shape)}")
    function = _Norm.apply if needs_gradient(x, weight, bias) else _norm
    return function(x, weight, bias, float(eps), centred)


def _norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    kernels, values, weight, bias = backend_operands(x, weight, bias)
    out = torch.empty_like(values)
    kernels.norm(values.view(-1, x.shape[-1]), weight, bias, eps, centred, out)
    return out.to(x.dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = (eps, centred)
        return _norm(x, weight, bias, eps, centred)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        kernels, rows, weight, grad = backend_operands(x, x.new_ones(x.shape[-1]) if weight is None else weight, grad)
        rows = rows.view(-1, x.shape[-1])
        grad = grad.view(rows.shape)
        grad_x, grad_weight = kernels.norm_gradient(rows, weight, grad, *ctx.settings)
        grad_bias = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return grad_x.view(x.shape), grad_weight if ctx.needs_input_grad[1] else None, grad_bias, None, None


def pointwise(x: Tensor, name: str) -> Tensor:
    """Applies one of `POINTWISE`. torch's CPU kernels treat the tail of a tensor differently from its body."""

    def kernel(x: Tensor) -> Tensor:
        kernels, values = backend_operands(x)
        out = torch.empty_like(values)
        kernels.pointwise(values, list(POINTWISE).index(name), out)
        return out.to(x.dtype)

    return with_stock_gradient(kernel, POINTWISE[name], x)


def row_sum(x: Tensor) -> Tensor:
    """Returns the float32 sum over the last dimension."""
    return _RowSum.apply(x)


class _RowSum(torch.autograd.Function):
    """Keeps no tensor, since routers go on to divide theirs in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        kernels, x = backend_operands(x)
        out = x.new_empty(x.shape[:-1], dtype=torch.float32)
        kernels.row_sum(x.view(out.numel(), x.shape[-1]), out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad[..., None].expand(ctx.shape)


def running_sum(x: Tensor) -> Tensor:
    """Returns `cumsum` over the last dimension, by doubling.

    torch's CUDA scan picks its order by the number of rows.
    """
    total = x.to(torch.promote_types(x.dtype, torch.float32))
    for shift in (1 << step for step in range((x.shape[-1] - 1).bit_length())):
        total = total + functional.pad(total[..., :-shift], (shift, 0))
    return total.to(x.dtype)


def softmax(x: Tensor, log: bool = False) -> Tensor:
    """Returns the float32 softmax or log-softmax over the last dimension."""

    def kernel(x: Tensor) -> Tensor:
        kernels, x = backend_operands(x.float())
        out = torch.empty_like(x)
        kernels.softmax(x.view(-1, x.shape[-1]), log, out.view(-1, x.shape[-1]))
        return out

    return with_stock_gradient(
        kernel, lambda x: (torch.log_softmax if log else torch.softmax)(x, -1, dtype=torch.float32), x
    )
