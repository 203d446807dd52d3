"""Imported by veRL in every process of a test run. Runs its own `delta_sharded` transport on a CPU, over Gloo."""

import importlib
import os
import sys
import time
from types import ModuleType, SimpleNamespace

import torch
import wrapt


def _cupy():
    """What the transport stages its buffers in."""
    cupy = ModuleType("cupy")
    cupy.ndarray = torch.Tensor
    cupy.uint8 = torch.uint8
    cupy.empty = torch.empty
    cupy.asarray = torch.as_tensor
    return cupy


class _Collective:
    """One Gloo group beside torch's default one, as Ray's NCCL group is."""

    def __init__(self):
        self._group = None

    def is_group_initialized(self, _):
        return self._group is not None

    def init_collective_group(self, size, rank, _, name):
        store = torch.distributed.FileStore(os.path.join(os.environ["TIM_TEST_FOLDER"], f"{name}.store"), size)
        self._group = torch.distributed.ProcessGroupGloo(store, rank, size)

    def barrier(self, _):
        self._group.barrier().wait()
        time.sleep(0.5)  # ZeroMQ drops what is published before a subscription has arrived, and NCCL is slower to start

    def broadcast(self, tensor, src_rank, group_name):
        self._group.broadcast(tensor, src_rank).wait()


class _OnHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        return function(*map(moved, args), **{key: moved(value) for key, value in (kwargs or {}).items()})


def _on_host(original, _, args, kwargs):
    with _OnHost():
        return original(*args, **kwargs)


def _all_on_host(original, _, args, kwargs):
    with _OnHost():
        return list(original(*args, **kwargs))


@wrapt.when_imported("verl.checkpoint_engine")
def _install(_):
    importlib.import_module("ray.util.collective")  # which would take the stand-in for a sign of NCCL
    sys.modules["cupy"] = _cupy()
    nccl = importlib.import_module("verl.checkpoint_engine.nccl_checkpoint_engine")
    delta = importlib.import_module("verl.checkpoint_engine.delta_checkpoint_engine")
    del sys.modules["cupy"]
    nccl.collective = delta.collective = _Collective()
    nccl.ray = SimpleNamespace(
        util=SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1"), get_runtime_context=nccl.ray.get_runtime_context
    )
    transport = delta.DeltaShardedCheckpointEngine
    transport._release_staging_pool = lambda *_: None
    wrapt.wrap_function_wrapper(transport, "_publish_flush", _on_host)
    wrapt.wrap_function_wrapper(transport, "receive_weights", _all_on_host)
