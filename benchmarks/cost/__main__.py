"""Adds up what the plugin costs a step, under `+tim=moe` with TIS, the guard and captures.

python -m benchmarks.cost [--growth]
"""

import argparse

from tabulate import tabulate

from benchmarks.cost import agents, driver, engine, head, transport, workers
from benchmarks.cost.workload import WORKLOADS, Workload
from benchmarks.hardware import describe


def print_costs(workload: Workload) -> None:
    costs = [cost for part in (driver, transport, agents, workers, head) for cost in part.costs(workload)]
    print(
        f"\n{workload.name} on {workload.gpus} H100s: {workload.rows:,} rows of up to {workload.longest:,} tokens, "
        f"{workload.sampled:,} sampled. Its step is scaled, and takes at least {workload.step_seconds:.0f} s."
    )
    for beside, title in {False: "in the step", True: "beside the step"}.items():
        rows = [
            [
                cost.part,
                cost.seconds,
                100 * cost.seconds / workload.step_seconds,
                cost.peak_bytes / 1e6,
                cost.moved_bytes / 1e9,
                cost.basis,
            ]
            for cost in costs
            if cost.beside == beside
        ]
        if not beside:
            total = sum(max(cost.seconds, 0) for cost in costs if not cost.beside)
            rows.append(["all, with no credit for savings", total, 100 * total / workload.step_seconds, None, None, ""])
        print(
            "\n"
            + tabulate(
                rows, [title, "s", "% of it", "peak MB", "GB moved", "basis"], floatfmt=["", ".2f", ".2f", ".0f", ".2f"]
            )
        )


def print_growth() -> None:
    found = [each for part in (driver, transport, agents, workers, head, engine) for each in part.growth()]
    rows = [[*each, each.tenfold / each.usual] for each in found]
    print("\n" + tabulate(rows, ["part", "ten times the", "unit", "before", "after", "ratio"], floatfmt=".3g"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--growth", action="store_true", help="instead, each part at one size and at ten times that")
    args = parser.parse_args()
    print(describe())
    with transport.queue():
        if args.growth:
            print_growth()
        else:
            for workload in WORKLOADS:
                print_costs(workload)


if __name__ == "__main__":
    main()
