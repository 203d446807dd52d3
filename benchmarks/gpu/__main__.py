"""Checks tim-plugin on this machine's GPU, and times it beside the stock path. Exits with 1 if a part fails."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.wheels import unpack

# With the start-up, one part then ends within ten minutes.
_PART_SECONDS = 540


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--toy", action="store_true", help="rehearse on the CPU, at toy sizes")
    parser.add_argument("--out", type=Path, help="the result file to add to (default: outputs/gpu.json or toy.json)")
    parser.add_argument("--timeout", type=float, default=_PART_SECONDS, help="a part's seconds (default: %(default)s)")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"no part is called {unknown[0]}; there are {', '.join(PARTS)}")
    out = args.out or Path("outputs", "toy.json" if args.toy else "gpu.json")
    with tempfile.TemporaryDirectory() as site:
        unpack(Path(site))
        sys.path.insert(0, site)
        try:
            from benchmarks.gpu.driver import run

            return run(args.parts or PARTS, args.toy, out.resolve(), args.timeout, site)
        except ModuleNotFoundError as error:
            python = f"{sys.version_info.major}.{sys.version_info.minor}"
            parser.error(
                f"{error}. Bring torch, transformers and Triton, and the folder gpu-wheels, which "
                f"`make gpu-wheels ARGS=--python={python}` fills on a machine with a network"
            )


if __name__ == "__main__":
    sys.exit(main())
