"""The CPU as a veRL platform."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from verl.plugin.platform import PlatformBase


def _nothing(*_: object, **__: object) -> None:
    """For what only an accelerator has: caches, allocator settings, streams and profilers."""


class _Device:
    """`torch.cpu`, with what veRL calls on `torch.cuda`."""

    empty_cache = reset_peak_memory_stats = staticmethod(_nothing)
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


class CpuPlatform(PlatformBase):
    device_name = "cpu"
    vendor_name = "generic"
    device_module = _Device()
    set_device = synchronize = set_allocator_settings = empty_cache = staticmethod(_nothing)
    profiler_start = profiler_stop = cudart = staticmethod(_nothing)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        # veRL passes this to `.to()`, where an integer would mean an accelerator.
        return "cpu"

    def device_count(self) -> int:
        return 1

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_resource_name(self) -> str:
        # veRL counts only resources called GPU or NPU, so each rank takes a pretend GPU.
        return "GPU"

    def ray_noset_envvars(self) -> list[str]:
        return []

    def is_ipc_supported(self) -> bool:
        return False

    @contextmanager
    def nvtx_range(self, msg: str) -> Iterator[None]:
        yield
