"""Answers Megatron-Core's direct calls to CUDA with the CPU."""

import contextlib
import functools
import sys

import torch
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch.utils._device import _device_constructors


class _Stream:
    """Work on a CPU is done when the call returns, so there is nothing to wait for."""

    def _nothing(self, *_, **__):
        pass

    __init__ = wait = wait_stream = wait_event = synchronize = _nothing

    def record_event(self):
        return self


def install(_core):
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.Stream = cuda.current_stream = cuda.default_stream = _Stream
    cuda.stream = cuda.nvtx.range = contextlib.nullcontext
    cuda.synchronize = cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = _type
    # `with torch.device(...)` caches the factories that it applies to, and has to see the originals.
    _device_constructors()
    for name in ("tensor", "zeros"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)

    moe_utils.te_general_gemm = None  # the router reads this name, which only Transformer Engine defines
    token_dispatcher.maybe_move_tensor_to_cpu = _split_sizes


def _on_cpu(factory):
    @functools.wraps(factory)
    def create(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _type(tensor, *args, **kwargs):
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    # The optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor".
    if isinstance(result, str) and sys._getframe(1).f_globals["__name__"].startswith("megatron."):
        return result.replace("torch.", "torch.cuda.")
    return result


def _split_sizes(sizes, as_numpy=False, **_):
    """The original converts only what it moves off a GPU, and all-to-all takes no tensor of sizes."""
    return sizes.numpy() if as_numpy and isinstance(sizes, torch.Tensor) else sizes
