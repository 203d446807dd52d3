"""The time and the memory that a call takes."""

import ctypes
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from tqdm import tqdm


def seconds(call: Callable[[], object]) -> float:
    """By the host's clock, from an idle GPU to an idle GPU."""
    _wait()
    start = time.perf_counter()
    call()
    _wait()
    return time.perf_counter() - start


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def samples(arms: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Each arm's times after one call that compiles and allocates. The order alternates, so that drift cancels."""
    times: dict[str, list[float]] = {name: [] for name in arms}
    for repeat in tqdm(range(repeats + 1), "timing", leave=False, disable=None):
        for name in list(arms)[:: -1 if repeat % 2 else 1]:
            times[name].append(seconds(arms[name]))
    return {name: values[1:] for name, values in times.items()}


def medians(arms: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples(arms, repeats).items()}


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most that torch's allocator held at once during a call, beyond what it held before. Results count."""
    if device != "cpu":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def peak_resident_bytes(call: Callable[[], object]) -> int:
    """How far a call raises this process's memory, whoever allocates it. Needs Linux and glibc."""

    def status(key: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory, unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before
