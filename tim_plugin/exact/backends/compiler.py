"""Builds the CPU kernels for this processor with the system's C compiler, once, into the user's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from tim_plugin.errors import TimError
from tim_plugin.hf.precision import has_native_bf16

_SOURCE = Path(__file__).with_name("cpu.c")
_FLAGS = ["-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]
_AVX512 = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def find_compiler() -> list[str] | None:
    names = [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]
    return next((command for command in map(shlex.split, names) if shutil.which(command[0])), None)


def instruction_flags() -> list[str]:
    """The instructions that torch uses, so that ATEN_CPU_CAPABILITY limits both alike."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return _AVX512 + ["-mavx512bf16"] * (has_native_bf16() and torch.cpu._is_avx512_bf16_supported())
    return ["-mfma", "-mavx2"] if capability == "AVX2" else []


@functools.cache
def library(*instructions: str) -> ctypes.CDLL:
    """Exact mode's kernels."""
    try:
        return _load([*_FLAGS, "-O2", *instructions])
    except OSError as error:
        raise TimError(
            f"exact mode cannot keep its CPU kernels in {_cache()}: {error}. Set XDG_CACHE_HOME to a writable folder"
        ) from error


def _load(flags: list[str]) -> ctypes.CDLL:
    folder = _cache()
    key = _digest(_SOURCE.read_bytes() + repr((flags, platform.machine(), platform.libc_ver())).encode())

    def place(built: Path) -> Path:
        """Named after its bytes, since loading a damaged library kills the process."""
        return folder / f"exact-{key}-{_digest(built.read_bytes())}.so"

    path = next((each for each in folder.glob(f"exact-{key}-*.so") if each == place(each)), None)
    if path is None:
        folder.mkdir(parents=True, exist_ok=True)
        # Workers may build at the same time. Each moves a whole file into place.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = _compile(flags, Path(scratch, "exact.so"))
            path = built.replace(place(built))
    return ctypes.CDLL(str(path))


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tim-plugin")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _compile(flags: list[str], output: Path) -> Path:
    compiler = find_compiler()
    if compiler is None:
        raise TimError("exact mode builds its CPU kernels with a C compiler, and found none. Install gcc, or set CC")
    for threads in (["-fopenmp"], []):  # Apple's clang has no OpenMP
        command = [*compiler, *flags, *threads, str(_SOURCE), "-o", str(output), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            return output
    raise TimError(f"{compiler[0]} cannot build exact mode's CPU kernels. Set CC to gcc 10 or later.\n{result.stderr}")
