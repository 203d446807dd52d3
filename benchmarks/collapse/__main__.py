"""Trains every arm, confirms three through main_ppo, and writes tables and figures. Run it again to resume."""

import argparse
import dataclasses
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.collapse import grid
from benchmarks.collapse.store import GRID, PRETRAINED, VERL, Store
from tim_plugin import TimError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collapse", description=__doc__)
    parser.add_argument("--out", type=Path, default="outputs/collapse", help="default: %(default)s")
    parser.add_argument("--seeds", type=int, nargs="+", default=grid.SEEDS, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="MODEL.OBJECTIVE.ARM.SEED", help="with wildcards")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core (default: %(default)s)")
    parser.add_argument("--no-confirm", action="store_true", help="leave out the runs through main_ppo")
    parser.add_argument("--no-pretrained", action="store_true", help="leave out the runs on distilgpt2, a download")
    fields = dataclasses.fields(grid.Setting)
    for field in fields:
        option = f"--{field.name.replace('_', '-')}"
        parser.add_argument(option, type=type(field.default), default=field.default, help="default: %(default)s")
    args = parser.parse_args(arguments)
    try:
        setting = grid.Setting(**{field.name: getattr(args, field.name) for field in fields})
        runs = grid.runs(tuple(dict.fromkeys(args.seeds)))
        for pattern in args.only:
            if not any(fnmatchcase(run.name, pattern) for run in runs):
                raise TimError(f"--only {pattern} matches no run; expected a name such as {runs[0].name}")
        if args.jobs < 1:
            raise TimError(f"--jobs is {args.jobs}; expected at least 1")
        runs = [run for run in runs if any(fnmatchcase(run.name, pattern) for pattern in args.only)]
        _experiment(Store(args.out, setting), runs, args.jobs, not args.no_confirm, not args.no_pretrained)
    except TimError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last finished run.", file=sys.stderr)
        return 130
    return 0


def _experiment(store: Store, runs: list[grid.Run], jobs: int, confirm: bool, with_pretrained: bool) -> None:
    from benchmarks.collapse import analysis, figures, pretrained, tables, work  # --help should not wait for veRL

    work.fill(store, GRID, runs, jobs)
    results = store.results(GRID, runs)
    chosen = analysis.to_confirm(results)
    if confirm:
        work.fill(store, VERL, chosen, jobs)
    confirmed = store.results(VERL, chosen)
    if with_pretrained:
        work.fill(store, PRETRAINED, pretrained.RUNS, jobs)
    report = tables.report(results, confirmed, store.results(PRETRAINED, pretrained.RUNS), store.setting)
    (store.folder / "report.md").write_text(report, encoding="utf-8")
    figures.draw(results, confirmed, store.setting, store.folder)
    print(f"\n{report}\nThe figures and report.md are in {store.folder}")


if __name__ == "__main__":
    sys.exit(main())
