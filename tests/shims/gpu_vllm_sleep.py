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
        caches = tree_leaves(self._runner.kv_caches)
        cache_storages = {cache.untyped_storage() for cache in caches}
        tensors = engine_memory.tensors_of(self._runner.get_model())
        weights = [tensor for tensor in tensors if tensor.untyped_storage() not in cache_storages]
        self._memory.release("weights", weights, offload="weights" in offload_tags)
        self._memory.release("kv_cache", caches, offload="kv_cache" in offload_tags)

    def wake_up(self, tags):
        self._memory.restore(tags)


def install(cpu_worker):
    del cpu_worker.CPUWorker.sleep
    del cpu_worker.CPUWorker.wake_up
    wrapt.wrap_function_wrapper(cpu_worker.CPUWorker, "init_device", _add_allocator)
    torch.cuda.mem_get_info = lambda *_: (0, 0)  # only logged


def _add_allocator(original, worker, args, kwargs):
    original(*args, **kwargs)
    allocator = _Allocator(worker.model_runner)
    gpu_worker.get_mem_allocator_instance = lambda: allocator
