"""How often a live diagnosis names the cause and the side, and whether the k3 that it promises comes true.

python -m benchmarks.doctor.live faults [--seeds N]
python -m benchmarks.doctor.live split MODEL ...
"""

import argparse
import logging
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from benchmarks.hardware import describe
from tests.fixtures.doctor import models
from tests.fixtures.doctor.faults import HEALTHY
from tests.fixtures.doctor.live import (
    diagnose,
    grade,
    planted,
    trained,
    with_key,
)
from tests.fixtures.doctor.reported import EARLY, LATE, MODELS
from tests.fixtures.doctor.system import System
from tim_plugin.log import logger


def faults(seeds: int, folder: Path) -> None:
    for title, cases in (("Written with the method", EARLY), ("Written after it", LATE)):
        rows, total = [], Counter[str]()
        for case in cases:
            grades = Counter(grade(case, diagnose(planted(case, seed), folder, case.hides)) for seed in range(seeds))
            rows.append([case.report, case.name, case.side, ", ".join(f"{n} {each}" for each, n in grades.items())])
            total += grades
        print(f"{title}: {dict(total)}\n{tabulate(rows, ['report', 'fault', 'side', 'result'])}\n", flush=True)
    results = Counter[str]()
    for name in MODELS:
        # Our packed mask has no sliding window, so with such a model that run is not healthy.
        for healthy in [each for each in HEALTHY if each.name != "packed" or "sliding_window" not in MODELS[name]]:
            for seed in range(seeds):
                system = System(trained(name), random.Random(seed))
                system.configured["temperature"] = (1.0, 0.7)[seed % 2]
                system.records_routes = system.replays_routes = name.endswith(("moe", "v3")) and seed % 3 == 1
                healthy.inject(system)
                found = diagnose(system, folder)
                results[", ".join(f"{each.cause} ({name}, {healthy.name})" for each in found.findings) or "none"] += 1
                results["a module"] += bool(found.location and found.location.module)
    print(f"Findings on healthy runs: {dict(results)}")


def split(names: Sequence[str], seeds: int, folder: Path) -> None:
    rows = []
    for name in names:
        checkpoints = trained(name) if name in MODELS else models.pretrained(name)
        for seed in range(seeds):
            before = diagnose(with_key(checkpoints, "", seed), folder)
            for part in [each for each in before.parts if each.fix.startswith("++tim.")]:
                after = diagnose(with_key(checkpoints, part.fix, seed), folder, fp32_lm_head="head" in part.fix)
                rows.append([name, seed, part.fix, before.k3, part.expected, after.k3, after.k3 / part.expected])
    print(tabulate(rows, ["model", "seed", "key", "k3", "promised", "measured", "ratio"], floatfmt=".2g"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["faults", "split"])
    parser.add_argument("models", nargs="*", default=["qwen3_moe", "deepseek_v3", "llama", "distilbert/distilgpt2"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    logger.setLevel(logging.ERROR)
    print(describe())
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "faults":
            faults(args.seeds, Path(folder))
        else:
            split(args.models, args.seeds, Path(folder))


if __name__ == "__main__":
    main()
