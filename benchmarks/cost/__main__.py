"""Adds up what the plugin costs a step, under `+tim=moe` with TIS, the guard and captures.

python -m benchmarks.cost [--growth]
"""

import argparse

from tabulate import tabulate

from benchmarks.cost import agents, driver, engine, fingerprint, head, transport, workers
from benchmarks.cost.workload import WORKLOADS, Cost, Workload
from benchmarks.hardware import describe

_HEADERS, _FORMATS = ["s", "% of the step", "peak MB", "GB moved", "basis"], ["", ".2f", ".2f", ".0f", ".2f"]


def print_costs(workload: Workload) -> None:
    costs = [cost for part in (driver, transport, agents, workers, fingerprint, head) for cost in part.costs(workload)]
    step = workload.step_seconds
    print(
        f"\n{workload.name} on {workload.gpus} H100s: {workload.rows:,} rows of up to {workload.longest:,} tokens, "
        f"{workload.sampled:,} sampled. Its step is scaled, and takes at least {step:.0f} s."
    )

    def print_table(title: str, parts: list[Cost], total: str = "") -> None:
        rows: list[list[object]] = [
            [
                each.part,
                each.seconds,
                100 * each.seconds / step,
                each.peak_bytes / 1e6,
                each.moved_bytes / 1e9,
                each.basis,
            ]
            for each in parts
        ]
        if total:
            seconds = sum(max(each.seconds, 0) for each in parts)
            rows.append([total, seconds, 100 * seconds / step, None, None, "the sum, with no credit for savings"])
        print("\n" + tabulate(rows, [title, *_HEADERS], floatfmt=_FORMATS))

    in_step = [cost for cost in costs if not cost.beside]
    routes = [cost for cost in in_step if cost.part.startswith("routes")]
    print_table("in the step", [cost for cost in in_step if cost not in routes], "all but routing replay")
    print_table("in the step, for routing replay", routes, "routing replay")
    print_table("beside the rollout, the recompute or the update", [cost for cost in costs if cost.beside])
    total = sum(max(cost.seconds, 0) for cost in in_step)
    on_megatron = total + fingerprint.megatron_extra_seconds(workload)
    for backend, seconds in (("FSDP", total), ("Megatron", on_megatron)):
        print(f"In all, with the weights as {backend} sends them: {seconds:.2f} s, or {seconds / step:.2%} of the step")


def print_growth() -> None:
    found = [each for part in (driver, transport, agents, workers, fingerprint, head, engine) for each in part.growth()]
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
