"""The command line. Each command imports its own module, so that planting never loads the plugin."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.doctor.unseen")
    parser.add_argument("command", choices=["plant", "score"])
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--only", metavar="NAME", nargs="+", default=[], help="the cases, by their folders' names")
    args = parser.parse_args()
    if args.command == "plant":
        from benchmarks.doctor.unseen.plant import plant

        plant(args.folder.absolute(), args.only)
    else:
        from benchmarks.doctor.unseen.score import score

        score(args.folder.absolute(), args.only)


if __name__ == "__main__":
    main()
