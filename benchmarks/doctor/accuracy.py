"""Injects faults into a real sampler and trainer, and counts how often the doctor names them.

python -m benchmarks.doctor.accuracy [--architectures llama gpt_neox mixtral] [--seed 1000] [--out FILE]
python -m benchmarks.doctor.accuracy --report FILE...
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from benchmarks.hardware import describe
from tests.fixtures.doctor.examine import examine
from tests.fixtures.doctor.faults import FAULTS, HEALTHY, Fault, vary
from tests.fixtures.doctor.models import ARCHITECTURES, Checkpoints, train
from tests.fixtures.doctor.system import System

CAUSES = list(dict.fromkeys(fault.cause for fault in FAULTS))


def capture(checkpoints: Checkpoints, faults: Sequence[Fault], seed: str) -> list[dict[str, Any]]:
    system = System(checkpoints, random.Random(seed))
    vary(system)
    for fault in faults:
        fault.inject(system)
    return system.run()


def cases(checkpoints: Checkpoints, args: argparse.Namespace) -> Iterator[Sequence[Fault]]:
    faults, rng = [fault for fault in FAULTS if fault.fits(checkpoints)], random.Random(args.seed)
    yield from ([fault] for fault in faults * args.repeats)
    pairs = 0
    while pairs < args.pairs:
        first, second = rng.sample(faults, 2)
        # Reporting before the temperature would hide a penalty or a truncation, and leave only one fault.
        hidden = any("reports_raw" in each.settings for each in (first, second)) and any(
            each.cause in ("logits_processor", "truncated_sampling") for each in (first, second)
        )
        if (
            first.cause != second.cause
            and not hidden
            and not first.settings.keys() & second.settings.keys() - {"configured"}
        ):
            pairs += 1
            yield first, second
    yield from ([HEALTHY[index % len(HEALTHY)]] for index in range(args.healthy))


def measure(checkpoints: Checkpoints, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for index, faults in enumerate(tqdm(list(cases(checkpoints, args)), checkpoints.architecture)):
        seed = f"{checkpoints.architecture}/{args.seed}/{index}"
        records = capture(checkpoints, faults, seed)
        result: dict[str, Any] = {"seed": seed, "faults": [(each.cause, each.side, each.name) for each in faults]}
        for mode, models in (("model", checkpoints), ("capture", None)):
            diagnosis = examine(records, models)
            result[mode] = [(finding.cause, finding.side) for finding in diagnosis.findings]
        yield result | {"k3": diagnosis.stats.metrics["tim/k3"]}


def report(results: Sequence[dict[str, Any]]) -> str:
    def first(result: dict[str, Any], mode: str) -> str:
        return result[mode][0][0] if result[mode] else "healthy"

    def injected(result: dict[str, Any]) -> set[str]:
        return {cause for cause, _, _ in result["faults"]}

    def ratio(hits: Sequence[bool]) -> str:
        return f"{sum(hits)} of {len(hits)} ({sum(hits) / max(len(hits), 1):.1%})"

    healthy = [each for each in results if injected(each) == {"healthy"}]
    singles = [each for each in results if len(each["faults"]) == 1 and each not in healthy]
    pairs = [each for each in results if len(each["faults"]) == 2]
    scores = {
        "one fault: first finding right": lambda mode: [first(each, mode) in injected(each) for each in singles],
        "one fault: cause and side right": lambda mode: [
            [*map(list, each[mode][:1])] == [list(each["faults"][0][:2])] for each in singles
        ],
        "one fault: any alarm": lambda mode: [bool(each[mode]) for each in singles],
        "two faults: first finding is one of them": lambda mode: [
            first(each, mode) in injected(each) for each in pairs
        ],
        "two faults: both named": lambda mode: [injected(each) <= {c for c, _ in each[mode]} for each in pairs],
        "healthy: a cause named": lambda mode: [first(each, mode) not in ("healthy", "unknown") for each in healthy],
        "healthy: an unexplained gap": lambda mode: [first(each, mode) == "unknown" for each in healthy],
    }
    rows = [[name, ratio(score("model")), ratio(score("capture"))] for name, score in scores.items()]
    tables = [tabulate(rows, ["", "with `--model` and `--earlier`", "capture alone"], "github")]
    for mode in ("model", "capture"):
        counts = Counter((each["faults"][0][0], first(each, mode)) for each in singles + healthy)
        columns = [*CAUSES, "healthy", "unknown"]
        heads = [f"injected \\ first finding ({mode})", *map(str, range(1, len(CAUSES) + 1)), *columns[-2:]]
        names = {cause: f"{number} `{cause}`" for number, cause in enumerate(CAUSES, 1)} | {"healthy": "`healthy`"}
        rows = [[name, *(str(counts[cause, found] or "") for found in columns)] for cause, name in names.items()]
        tables.append(tabulate(rows, heads, "github"))
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--architectures", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    add("--seed", type=int, default=1000)
    add("--repeats", type=int, default=2, help="runs of each fault, for each architecture")
    add("--pairs", type=int, default=20)
    add("--healthy", type=int, default=64)
    add("--out", type=Path, help="save each case's result here, as JSON")
    add("--report", type=Path, nargs="+", help="print the tables for saved results, and run nothing")
    args = parser.parse_args()
    if args.report:
        results = [result for path in args.report for result in json.loads(path.read_text())]
    else:
        results = [result for name in args.architectures for result in measure(train(name, args.seed), args)]
        print(describe())
    if args.out:
        args.out.write_text(json.dumps(results))
    print(report(results))


if __name__ == "__main__":
    main()
