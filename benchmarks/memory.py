"""Peak bytes on two simulated GPUs, `+tim=auto` beside stock veRL: python -m benchmarks.memory [WORD ...]

With words, it runs the cases whose names have them all. It needs the packages that `make test-slow` installs.
"""

import importlib
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate


def main() -> None:
    memory = importlib.import_module("tests.engines.peak_memory")  # by name, since the tests have no types
    names = [name for name in memory.CASES if all(word in name for word in sys.argv[1:])]
    with tempfile.TemporaryDirectory() as folder:
        found = memory.measure(Path(folder), names)
    rows = []
    for name, arms in found.items():
        peaks = (memory.worst_rank(arms, stage) for stage in memory.STAGES)
        rows.append([name, *(f"{auto / 1e6:.1f} / {stock / 1e6:.1f} = {auto / stock:.3f}" for stock, auto in peaks)])
    print(tabulate(rows, ["MB, `auto` / stock", *memory.STAGES], "github"))


if __name__ == "__main__":
    main()
