"""Times each command as a whole process, and beside it that of another checkout. It all takes about half an hour."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.commands.cases import Case, cases
from benchmarks.commands.process import measure
from benchmarks.hardware import describe

_ROOT = Path(__file__).parents[2]
_SHOWN = 44  # characters of the output's first line, which has the verdict


def _search_path(checkout: Path, links: Path) -> str:
    """An install renames two of the folders."""
    links.mkdir()
    for name in ("adapters", "recipes"):
        (links / f"tim_{name}").symlink_to(checkout.absolute() / name)
    return f"{checkout.absolute()}:{links}"


@contextmanager
def _busy_cores(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _cell(case: Case, search_path: str, busy: int) -> str:
    arguments = case.arguments()
    try:
        with _busy_cores(busy):
            usage = measure(case.program, arguments, {"PYTHONPATH": search_path})
    except ChildProcessError as error:
        return f"failed: {str(error).splitlines()[-2]}"
    verdict = usage.output.partition("\n")[0][:_SHOWN]
    return f"{usage.seconds:.2f} s, {usage.cpu_seconds:.2f} s of CPU, {usage.peak_bytes / 1e9:.2f} GB; {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--baseline", type=Path, help="another checkout, which runs each case first")
    parser.add_argument("--inputs", type=Path, help="keep the inputs in this folder, for later runs")
    parser.add_argument("--busy", type=int, default=0, help="keep this many cores busy with other work")
    args = parser.parse_args()
    print(describe())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.inputs or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        checkouts = {"baseline": args.baseline, "this": _ROOT}
        arms = {arm: _search_path(checkout, Path(scratch, arm)) for arm, checkout in checkouts.items() if checkout}
        for case in cases(folder):
            for arm, search_path in arms.items() if re.search(args.pattern, case.name) else ():
                print(f"{case.name} | {arm} | {_cell(case, search_path, args.busy)}", flush=True)


if __name__ == "__main__":
    main()
