"""The command line."""

import argparse
from pathlib import Path

from benchmarks.doctor.postmortem import accuracy, runs, speed

HELD_OUT_SEEDS = [101, 102, 103, 104]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.doctor.postmortem")
    commands = parser.add_subparsers(dest="command", required=True)
    known = commands.add_parser("runs", help="train the runs that DIR lacks, and score the post-mortem on them")
    known.add_argument("folder", metavar="DIR", type=Path)
    known.add_argument("--seeds", type=int, nargs="+", default=HELD_OUT_SEEDS)
    known.add_argument("--only", nargs="+", choices=runs.CASES, default=list(runs.CASES))
    public = commands.add_parser("healthy", help="count false alarms on logs of runs that did not collapse")
    public.add_argument("logs", metavar="LOG", type=Path, nargs="+")
    large = commands.add_parser("speed", help="time tim doctor on a large log of each format")
    large.add_argument("--megabytes", type=int, default=1000)
    large.add_argument("--only", nargs="+", choices=speed.WRITERS, default=list(speed.WRITERS))
    args = parser.parse_args()
    if args.command == "runs":
        runs.train(args.folder, args.seeds, args.only)
        accuracy.score_runs(args.folder, args.seeds, args.only)
    elif args.command == "healthy":
        accuracy.score_healthy(args.logs)
    else:
        speed.measure(args.only, args.megabytes * 10**6)


if __name__ == "__main__":
    main()
