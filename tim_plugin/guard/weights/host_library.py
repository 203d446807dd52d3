"""Builds sums.c for this processor, once, and keeps the library in the user's cache."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from tim_plugin.exact.backends.compiler import find_compiler, instruction_flags

_SOURCE = Path(__file__).with_name("sums.c")
_FLAGS = ["-O3", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# It builds in under a second. A compiler that hangs must not hold up a sync.
_BUILD_SECONDS = 30


def load() -> ctypes.CDLL | None:
    """None on a machine that cannot build, keep or load it."""
    flags = [*_FLAGS, *instruction_flags()]
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tim-plugin")
        key = _digest(_SOURCE.read_bytes() + repr((flags, platform.machine(), platform.libc_ver())).encode())
        # A library is named after its bytes, since loading a damaged one kills the process.
        sound = (each for each in folder.glob(f"sums-{key}-*.so") if each.stem.endswith(_digest(each.read_bytes())))
        path = next(sound, None) or _build(flags, folder, key)
        return ctypes.CDLL(str(path)) if path else None
    except (OSError, RuntimeError, subprocess.SubprocessError):
        return None


def _build(flags: list[str], folder: Path, key: str) -> Path | None:
    if not (compiler := find_compiler()):
        return None
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # ranks build at the same time
        built = Path(scratch, "sums.so")
        for threads in (["-fopenmp"], []):  # Apple's clang has no OpenMP
            command = [*compiler, *flags, *threads, str(_SOURCE), "-o", str(built)]
            if subprocess.run(command, capture_output=True, check=False, timeout=_BUILD_SECONDS).returncode == 0:
                return built.replace(folder / f"sums-{key}-{_digest(built.read_bytes())}.so")
    return None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
