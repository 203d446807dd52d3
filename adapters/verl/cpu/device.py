"""The CPU in the place of `torch.cuda`."""

import psutil
import torch


def nothing(*_: object, **__: object) -> None:
    """Stands in for what only an accelerator has: caches, allocator settings, streams and profilers."""


class Device:
    """`torch.cpu`, with what veRL calls on `torch.cuda`."""

    empty_cache = ipc_collect = reset_peak_memory_stats = staticmethod(nothing)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def __getattr__(self, name: str) -> object:
        return getattr(torch.cpu, name)

    def get_device_name(self, *_: object) -> str:
        return "CPU"

    def memory_allocated(self, *_: object) -> int:
        return psutil.Process().memory_info().rss

    memory_reserved = max_memory_allocated = max_memory_reserved = memory_allocated

    def mem_get_info(self, *_: object) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total
