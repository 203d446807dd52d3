"""Plants faults in runs of published models, and counts the doctor's false all-clears and false causes.

python -m benchmarks.doctor.pretrained FOLDER [--models M ...] [--lengths short long] [--sample-only]

FOLDER keeps each capture and each verdict, so that a run that is cut off goes on where it stopped.
"""

import argparse
import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.hardware import describe
from tests.fixtures.doctor.examine import examine
from tests.fixtures.doctor.faults import FAULTS, Fault
from tests.fixtures.doctor.models import Checkpoints, pretrained
from tests.fixtures.doctor.system import System

Records = list[dict[str, Any]]
MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
# Rows, the range of the prompts' lengths, and sampled tokens.
LENGTHS = {"short": (8, (10, 24), 32), "long": (4, (250, 300), 160)}
_STEPS, _TRIPLED = 4, 3
_BORROWED = ("engine uses 0.87", "unasked {'top_p': 0.87}", "repetition 1.05", "8-bit weights", "decode one ahead")
PLANTED = (
    Fault("stale_weights", "engine", "one update behind", {"engine.version": 0}),
    Fault("stale_prefix_cache", "engine", "stale prefix cache", {"cache_version": 0}),
    Fault("retokenized", "engine", "dropped token", {"drops_token": True}),
    *(fault for fault in FAULTS if fault.name in _BORROWED),
)
SOUND = (
    *(Fault("healthy", "", f"step {step}", {}) for step in range(1, _STEPS + 1)),
    Fault("healthy", "", "float32 trainer", {"trainer.dtype": torch.float32}),
)


def sample(checkpoints: Checkpoints, length: str, fault: Fault) -> Records:
    rows, prompt_lengths, tokens = LENGTHS[length]
    system = System(checkpoints, random.Random(f"{length}/{fault.name}"), rows, tokens, prompt_lengths=prompt_lengths)
    system.engine.version = system.trainer.version = 1
    fault.inject(system)
    return system.run()


def judge(checkpoints: Checkpoints, fault: Fault, records: Records, before: Sequence[Records]) -> dict[str, Any]:
    """The first cause, or "healthy", given the models, given the steps before, and given neither."""
    history = [record | {"step": step} for step, rows in enumerate([*before, records], 1) for record in rows]
    diagnoses = {"model": examine(records, checkpoints), "alone": examine(records, None)}
    if before:
        diagnoses["steps"] = examine(history, None)
    verdicts = {given: each.findings[0].cause if each.findings else "healthy" for given, each in diagnoses.items()}
    return {"name": fault.name, "cause": fault.cause, "k3": diagnoses["alone"].stats.metrics["tim/k3"], **verdicts}


def kept(path: Path, make: Callable[..., Any], *arguments: object) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(make(*arguments)))
    return json.loads(path.read_text())


def measure(checkpoints: Checkpoints, length: str, folder: Path, judges: bool) -> Iterator[dict[str, Any]]:
    faults = (*SOUND, *PLANTED)
    captures = [kept(folder / f"capture-{n}.json", sample, checkpoints, length, each) for n, each in enumerate(faults)]
    for number, fault in enumerate(faults if judges else ()):
        # A healthy step follows the other healthy ones. A trainer does not change its type in the middle of a run.
        before = [each for n, each in enumerate(captures[:_STEPS]) if n != number and fault is not SOUND[-1]]
        yield kept(folder / f"verdict-{number}.json", judge, checkpoints, fault, captures[number], before)


def counts(results: Sequence[dict[str, Any]]) -> Iterator[list[object]]:
    usual = sum(each["k3"] for each in results[:_STEPS]) / _STEPS
    tripled = [each for each in results if each["cause"] != "healthy" and each["k3"] >= _TRIPLED * usual]
    for given in ("model", "steps", "alone"):
        sound = [each[given] for each in results if each["cause"] == "healthy" and given in each]
        yield [
            f"{usual:.1e}",
            given,
            f"{sum(each[given] == 'healthy' for each in tripled)} of {len(tripled)}",
            sum(each[given] == each["cause"] for each in tripled),
            f"{sum(each not in ('healthy', 'unknown') for each in sound)} of {len(sound)}",
            sound.count("unknown"),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--lengths", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--sample-only", action="store_true", help="write the captures, and do not run the doctor")
    args, table = parser.parse_args(), []
    for name in args.models:
        checkpoints = pretrained(name)
        for length in args.lengths:
            folder = args.folder / Path(name).name / length
            if results := list(measure(checkpoints, length, folder, not args.sample_only)):
                print(f"{name}, {length}", tabulate(results, "keys", floatfmt=".1e"), sep="\n", end="\n\n")
                table += [[name, length, *row] for row in counts(results)]
    faulty, sound = ("tripled: Healthy", "named right"), ("healthy: a cause", "unexplained")
    print(describe(), tabulate(table, ["model", "length", "usual k3", "given", *faulty, *sound], "github"), sep="\n")


if __name__ == "__main__":
    main()
