"""Compiles device.cpp against the installed torch, once, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")


def build():
    """Of several processes that ask at once, one compiles and the others wait. None sees half a file."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    identity = f"{importlib.metadata.version('torch')} {torch_folder} {_SOURCE.read_text()}"
    folder = Path(sys.prefix, "simulated_gpu")
    target = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            unfinished = target.with_suffix(".part")
            options = ["-std=c++20", "-shared", "-fPIC", "-isystem", torch_folder / "include"]
            libraries = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *options, _SOURCE, *libraries, "-o", unfinished], check=True)
            unfinished.rename(target)
    return target


@functools.cache
def load():
    device = ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
    for counter in (device.gpu_held_bytes, device.gpu_peak_bytes, device.gpu_waits):
        counter.restype = ctypes.c_int64
    device.gpu_set_capacity.argtypes = [ctypes.c_int64]
    device.gpu_resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    return device
