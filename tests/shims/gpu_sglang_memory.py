"""Gives SGLang a memory saver that frees host memory, where its own package intercepts CUDA's allocations."""

import contextlib
import weakref
from collections import defaultdict
from types import SimpleNamespace

import engine_memory
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Allocations(TorchDispatchMode):
    """Adds each storage that is allocated inside `with` to a set."""

    def __init__(self, storages):
        super().__init__()
        self._storages = storages

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self._storages.update(_storages_of(result) - _storages_of((args, kwargs)))
        return result


def _storages_of(values):
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


class _MemorySaver:
    """What SGLang calls of `torch_memory_saver`."""

    enabled = True

    def __init__(self):
        self._regions = defaultdict(weakref.WeakSet)
        self._backed_up = set()
        self._memory = engine_memory.SleepingMemory()

    def region(self, tag, enable_cpu_backup=False):
        if enable_cpu_backup:
            self._backed_up.add(tag)
        return _Allocations(self._regions[tag])

    def pause(self, tag):
        self._memory.release(tag, set(self._regions[tag]), offload=tag in self._backed_up)

    def resume(self, tag):
        self._memory.restore([tag])


def install(adapter):
    adapter.import_error = None
    adapter.torch_memory_saver = SimpleNamespace(configure_subprocess=contextlib.nullcontext)
    adapter._memory_saver = _MemorySaver()
