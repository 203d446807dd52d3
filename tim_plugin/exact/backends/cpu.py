"""The CPU backend: calls into cpu.c. Tensors come contiguous and checked from `kernels`."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tim_plugin.exact.backends.compiler import instruction_flags, library
from tim_plugin.exact.recurrence import Heads, Segments
from tim_plugin.exact.spans import Spans

DTYPES = (torch.float32, torch.bfloat16)


@functools.cache
def _library() -> ctypes.CDLL:
    return library(*instruction_flags())


def _argument(value: Tensor | float | None) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_double(value)
    return None if value is None else ctypes.c_int64(value)


def _call(name: str, *values: Tensor | float | None) -> None:
    if getattr(_library(), f"tim_{name}")(*map(_argument, (*values, torch.get_num_threads()))):
        raise MemoryError(f"exact mode's {name} ran out of memory")


def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, transposed: bool, out: Tensor
) -> None:
    sizes = (1 if offsets is None else len(weight), *out.shape, x.shape[1])
    _call("matmul", x, weight, bias, out, offsets, *sizes, transposed, x.element_size(), out.element_size())


def outer(left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> None:
    _call("outer", left, right, out, offsets, *out.shape, out.element_size())


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    spans: Spans,
    scale: float,
    cap: float,
    log_mass: Tensor,
    out: Tensor,
) -> None:
    sizes = (*q.shape[:2], *k.shape[1:], v.shape[2])
    mask = (spans.slots, spans.start, spans.stop)
    _call("attention", q, k, v, sinks, out, log_mass, *mask, *sizes, scale, cap, q.element_size())


def attention_gradient(
    tensors: Sequence[Tensor], log_mass: Tensor, spans: Spans, scale: float, cap: float, grads: Sequence[Tensor]
) -> None:
    q, k, v, *_ = tensors
    sizes = (*q.shape[:2], *k.shape[1:], v.shape[2])
    mask = (spans.slots, spans.start, spans.stop, *spans.envelope)
    _call("attention_gradient", *tensors, log_mass, *mask, *grads, *sizes, scale, cap, q.element_size())


def row_sum(x: Tensor, out: Tensor) -> None:
    _call("sum", x, out, *x.shape, x.element_size())


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool, out: Tensor) -> None:
    _call("norm", x, weight, bias, out, *x.shape, eps, centred, x.element_size())


@torch.enable_grad()
def norm_gradient(x: Tensor, weight: Tensor, grad: Tensor, eps: float, centred: bool) -> tuple[Tensor, ...]:
    """Those of `x` and `weight`, from torch's own norm in float32."""
    rows, scales = (values.detach().float().requires_grad_() for values in (x, weight))
    norm = torch.nn.functional.layer_norm if centred else torch.nn.functional.rms_norm
    return torch.autograd.grad(norm(rows, scales.shape, scales, eps=eps), (rows, scales), grad.float())


def pointwise(x: Tensor, function: int, out: Tensor) -> None:
    _call("pointwise", x, out, x.numel(), function, x.element_size())


def softmax(x: Tensor, log: bool, out: Tensor) -> None:
    """torch's own kernel already takes a contiguous float32 row at a time, on one thread."""
    (torch.log_softmax if log else torch.softmax)(x, -1, out=out)


def convolve(x: Tensor, weight: Tensor, segments: Segments, history: Tensor, out: Tensor) -> None:
    sizes = (len(segments.starts), *x.shape, weight.shape[1])
    _call("convolve", x, weight, out, *segments, history, *history.stride(), *sizes, x.element_size())


def delta_rule(
    inputs: Sequence[Tensor], heads: Heads, eps: float, segments: Segments, states: Tensor, out: Tensor
) -> None:
    sizes = (len(segments.starts), len(out), *heads)
    _call("delta_rule", *inputs, out, *segments, states, states.stride(0), *sizes, eps, out.element_size())


def _sweep(name: str, shared: Sequence[Tensor], *arguments: Tensor | int | None) -> None:
    *_, grad_states, starts, _ = shared
    _call(name, *shared, *arguments, len(starts), *grad_states.shape[1:])


def delta_reverse(
    shared: Sequence[Tensor], q: Tensor, residuals: Tensor | None, grad_k: Tensor | None, period: int
) -> None:
    _sweep("delta_reverse", shared, q, residuals, grad_k, period)


def delta_replay(
    shared: Sequence[Tensor], v: Tensor, residuals: Tensor, grad_q: Tensor, grad_k: Tensor, anchors: Tensor, period: int
) -> None:
    _sweep("delta_replay", shared, v, residuals, grad_q, grad_k, anchors, period)
