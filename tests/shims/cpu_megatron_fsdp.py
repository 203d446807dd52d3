"""Puts Megatron-FSDP's buffers and device meshes on the CPU."""

import functools

import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from torch.distributed import DeviceMesh


class _Cpu(str):
    """Megatron-FSDP writes the current device as f"cuda:{...}", only to compare its own with it."""

    def __format__(self, _):
        return "0"


def install(adapter):
    wrapper = adapter.FullyShardedDataParallel
    build = wrapper.__init__

    @functools.wraps(build)
    def on_cpu(*args, **kwargs):
        torch.cuda.current_device = lambda: _Cpu("cpu")
        build(*args, **kwargs | {"device": torch.device("cpu")})

    wrapper.__init__ = on_cpu
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = staticmethod(lambda group, device_type, **options: from_group(group, "cpu", **options))
    param_and_grad_buffer.gradient_reduce_preprocessing = _scale_before_summing


def _scale_before_summing(gradients, factor, _config):
    """gloo has no sum that multiplies first."""
    gradients.mul_(factor or 1)
    return torch.distributed.ReduceOp.SUM
