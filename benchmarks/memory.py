"""Peak bytes on two simulated GPUs, `+tim=auto` beside stock veRL: python -m benchmarks.memory [WORD ...]

With words, it runs the cases whose names have them all. It needs the packages that `make test-slow` installs.
"""

import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from tests.fixtures.real_runs import peak_memory


def main() -> None:
    names = [name for name in peak_memory.CASES if all(word in name for word in sys.argv[1:])]
    with tempfile.TemporaryDirectory() as folder:
        found = peak_memory.measure(Path(folder), names)
    rows = []
    for name, arms in found.items():
        peaks = (peak_memory.worst_rank(arms, stage) for stage in peak_memory.STAGES)
        rows.append([name, *(f"{auto / 1e6:.1f} / {stock / 1e6:.1f} = {auto / stock:.3f}" for stock, auto in peaks)])
    print(tabulate(rows, ["MB, `auto` / stock", *peak_memory.STAGES], "github"))


if __name__ == "__main__":
    main()
