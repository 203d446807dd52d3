"""Gives vLLM's CPU worker the GPU worker's own `sleep` and `wake_up`, over an allocator that frees host memory."""

import engine_memory
import torch
import wrapt
from torch.utils._pytree import tree_leaves
from vllm.v1.worker import gpu_worker


class _Allocator:
    """What the worker calls of `CuMemAllocator`."""

    def __init__(self, runner):
        self._runner = runner
        self._memory = engine_memory.SleepingMemory()

    def sleep(self, offload_tags):
        caches = {cache.untyped_storage() for cache in tree_leaves(self._runner.kv_caches)}
        weights = {tensor.untyped_storage() for tensor in _tensors_of(self._runner.get_model())} - caches
        self._memory.release("weights", weights, offload="weights" in offload_tags)
        self._memory.release("kv_cache", caches, offload="kv_cache" in offload_tags)

    def wake_up(self, tags):
        self._memory.restore(tags)


def _tensors_of(model):
    """Plain attributes too, since the allocator takes all that is made while the model loads."""
    for module in model.modules():
        values = [*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()]
        yield from (value for value in values if isinstance(value, torch.Tensor))


def install(cpu_worker):
    del cpu_worker.CPUWorker.sleep
    del cpu_worker.CPUWorker.wake_up
    wrapt.wrap_function_wrapper(cpu_worker.CPUWorker, "init_device", _add_allocator)
    torch.cuda.mem_get_info = lambda *_: (0, 0)  # only logged


def _add_allocator(original, worker, args, kwargs):
    original(*args, **kwargs)
    allocator = _Allocator(worker.model_runner)
    gpu_worker.get_mem_allocator_instance = lambda: allocator
