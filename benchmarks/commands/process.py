"""Runs a Python program, and measures the whole process."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

TIM = "from tim_plugin.cli import main; sys.exit(main(sys.argv[1:]))"
# A child's peak memory starts at its parent's size unless the child reads its own.
_PREAMBLE = """
import atexit, sys
peak = lambda: next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
"""
_VERDICTS = (0, 1, 4)  # the exit codes that are no error


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


def measure(program: str, arguments: Sequence[object], variables: Mapping[str, str] | None = None) -> Usage:
    """It runs outside the checkout, so that `PYTHONPATH` alone decides which code it imports."""
    command = [sys.executable, "-c", _PREAMBLE + program, *map(str, arguments)]
    cpu_before = sum(os.times()[2:4])
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(variables or {})}, cwd="/")
    seconds = time.perf_counter() - started
    if done.returncode not in _VERDICTS or "Traceback" in done.stderr:
        raise ChildProcessError(done.stderr[-2000:])
    return Usage(seconds, sum(os.times()[2:4]) - cpu_before, 1024 * int(done.stderr.split()[-1]), done.stdout)
