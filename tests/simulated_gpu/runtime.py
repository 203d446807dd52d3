"""`torch.cuda` for the simulated GPU: what torch would ask CUDA's runtime."""

import contextlib
from types import SimpleNamespace

import torch
import torch._dynamo  # first, since it lists the functions that are replaced here

from tests.simulated_gpu import library
from tests.simulated_gpu.meter import CAPACITY

# Those of an H100, so that libraries take the paths that they take there.
_CARD = SimpleNamespace(
    name="NVIDIA H100 (simulated)",
    major=9,
    minor=0,
    total_memory=CAPACITY,
    multi_processor_count=132,
    gcnArchName="",
    clock_rate=1_980_000,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    L2_cache_size=50 << 20,
)


def _returning(value):
    return lambda *_, **__: value


_nothing = _returning(None)
_no_context = _returning(contextlib.nullcontext())


class Stream(contextlib.nullcontext):
    """A stream or an event. Work is done when its call returns, so there is nothing to order."""

    cuda_stream = 0
    device = torch.device("cuda:0")
    wait = wait_stream = wait_event = record = _nothing
    query = _returning(True)
    is_capturing = _returning(False)
    elapsed_time = _returning(1.0)

    def __init__(self, *_, **__):
        super().__init__(self)

    def record_event(self, *_):
        return Stream()

    def synchronize(self):
        library.load().gpu_wait()


def install():
    _install_device()
    _install_streams()
    _install_memory()
    _install_storage()
    # Kernels draw from the host's default generator.
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def _install_device():
    cuda = torch.cuda
    cuda._initialized = True
    cuda.init = cuda._lazy_init = cuda.set_device = _nothing
    cuda.is_available = cuda.is_initialized = cuda.is_bf16_supported = _returning(True)
    cuda.current_device = cuda._exchange_device = cuda._maybe_exchange_device = _returning(0)
    cuda.device_count = _returning(1)
    cuda.get_device_properties = _returning(_CARD)
    cuda.get_device_name = _returning(_CARD.name)
    cuda.get_device_capability = _returning((_CARD.major, _CARD.minor))
    cuda.nvtx.range = _no_context
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _nothing


def _install_streams():
    cuda = torch.cuda
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = torch.accelerator.current_stream = Stream
    cuda.stream = _no_context
    cuda.set_stream = torch.Tensor.record_stream = _nothing
    cuda.is_current_stream_capturing = _returning(False)
    cuda.synchronize = lambda *_, **__: Stream().synchronize()


def _install_memory():
    cuda = torch.cuda
    device = library.load()
    cuda.memory_allocated = cuda.memory_reserved = lambda *_, **__: device.gpu_held_bytes()
    cuda.max_memory_allocated = cuda.max_memory_reserved = lambda *_, **__: device.gpu_peak_bytes()
    cuda.mem_get_info = lambda *_, **__: (CAPACITY - device.gpu_held_bytes(), CAPACITY)
    # The peak is reset by `measured` alone, so that no library resets it in the middle of a measurement.
    cuda.reset_peak_memory_stats = cuda.empty_cache = cuda.ipc_collect = _nothing
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()


def _install_storage():
    """These two are compiled into torch for each kind of device, and do not go through its dispatcher."""
    host_resize = torch.UntypedStorage.resize_
    host_clone = torch.UntypedStorage.clone

    def resize(storage, size):
        if storage.device.type != "cuda":
            return host_resize(storage, size)
        torch.empty(size, dtype=torch.uint8, device="cuda")  # raises OutOfMemoryError, which cannot cross ctypes
        library.load().gpu_resize_storage(storage._cdata, size)
        return storage

    def clone(storage):
        if storage.device.type != "cuda":
            return host_clone(storage)
        return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.clone = clone
