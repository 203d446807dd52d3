"""The simulated GPU's memory, measured and limited."""

from contextlib import contextmanager
from dataclasses import dataclass

from tests.simulated_gpu import library

CAPACITY = 80 << 30


@dataclass
class Usage:
    """Bytes held as a block began and at its peak, and how often the host waited for the device in it."""

    before: int
    peak: int = 0
    waits: int = 0

    @property
    def added(self):
        return self.peak - self.before


@contextmanager
def measured():
    device = library.load()
    usage = Usage(device.gpu_held_bytes())
    waits = device.gpu_waits()
    device.gpu_reset_peak()
    try:
        yield usage
    finally:
        usage.peak = device.gpu_peak_bytes()
        usage.waits = device.gpu_waits() - waits


@contextmanager
def limited(free_bytes):
    """Inside, torch raises OutOfMemoryError once so many more bytes are held."""
    device = library.load()
    device.gpu_set_capacity(device.gpu_held_bytes() + free_bytes)
    try:
        yield
    finally:
        device.gpu_set_capacity(CAPACITY)
