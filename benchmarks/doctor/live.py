"""How often a live diagnosis names the cause and the side, and whether the k3 that it promises comes true.

python -m benchmarks.doctor.live faults [--seeds N]
python -m benchmarks.doctor.live split MODEL ...
"""

import argparse
import functools
import logging
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from benchmarks.doctor import models
from benchmarks.doctor.faults import HEALTHY, Fault
from benchmarks.doctor.reported import EARLY, LATE, MODELS, Reported
from benchmarks.doctor.system import Side, System
from benchmarks.hardware import describe
from tim_plugin import use_fp32_lm_head
from tim_plugin.config import TimConfig
from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import Finding
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.route_codec import decode_routes
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.live.models import ModelEngine, ModelTrainer
from tim_plugin.doctor.live.sides import Job, Line
from tim_plugin.guard.files import AnomalyFiles
from tim_plugin.guard.live import Diagnoser, LiveJob
from tim_plugin.hf.settings import Settings, read_settings
from tim_plugin.hf.types import Model
from tim_plugin.log import logger

STEP = models.UPDATES + 1


class _Engine(ModelEngine):
    def __init__(self, model: Model, claimed: Settings) -> None:
        super().__init__(model)
        self._claimed = claimed

    def settings(self) -> Settings:
        return super().settings() | self._claimed


class _LeakingTrainer(ModelTrainer):
    def forward(self, lines: Sequence[Line], job: Job) -> list[Tensor]:
        [packed] = super().forward([Line(torch.cat([line.ids for line in lines]), lines[0].kept)], job)
        return list(packed.split([len(line.ids) for line in lines]))


@functools.cache
def trained(name: str, steps: int = 250) -> models.Checkpoints:
    checkpoints = models.train(name, steps=steps, **MODELS[name])
    for model in checkpoints.versions:
        for key, bias in model.named_buffers():
            if key.endswith("correction_bias"):  # as GLM 5.2's: near 7, within a quarter
                bias.copy_(6.8 + 0.25 * torch.rand(bias.shape, generator=torch.Generator().manual_seed(0)))
    return checkpoints


def as_rollouts(records: list[dict[str, Any]], has_routes: bool) -> Rollouts:
    starts = [record["mask"].index(1) for record in records]

    def column(key: str) -> Tensor:
        rows = [[each or 0 for each in record[key][start:]] for record, start in zip(records, starts, strict=True)]
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], True)

    return Rollouts(
        [str(index) for index in range(len(records))],
        [torch.tensor(record["token_ids"]) for record in records],
        starts,
        column("mask"),
        column("rollout_log_probs"),
        column("trainer_log_probs"),
        column("mask"),
        [Audit(None, [(0, len(each["mask"]), each["weight_versions"][-1])]) for each in records],
        models.UPDATES,
        (lambda rows: [decode_routes(records[row]["routes"]) for row in rows]) if has_routes else None,
    )


def diagnose(system: System, folder: Path, hides: bool = False, fp32_lm_head: bool = False) -> LiveDiagnosis:
    """One step of `system`, diagnosed as a run does it."""
    checkpoints, lags = system.checkpoints, system.declares_versions
    declared = read_settings(checkpoints.versions[-1].config)
    rollouts = as_rollouts(system.run(), system.replays_routes)
    engine = _Engine(system.engine.load(checkpoints, -1 if lags else None), declared if hides else {})
    trainer = (_LeakingTrainer if system.leaks else ModelTrainer)(system.trainer.load(checkpoints))
    dtypes = system.engine.dtype, system.trainer.dtype
    job = LiveJob(engine, trainer, declared, dtypes, replays_sets=system.replays_sets)
    facts = RunInfo(**system.configured, max_lag=None if lags else 0, fp32_lm_head=fp32_lm_head)
    config = TimConfig.model_validate({})
    diagnoser = Diagnoser(config.diagnose, facts, folder, lambda _: job, AnomalyFiles(folder, config.capture))
    diagnoser.diagnose(rollouts, STEP)
    found = diagnoser.recent(STEP)
    assert found, "the diagnosis failed"
    return found


def planted(case: Reported, seed: int, steps: int = 250) -> System:
    system = System(trained(case.model, steps), random.Random(seed))
    Fault(case.cause, case.side, case.name, case.settings).inject(system)
    return system


def _named(finding: Finding) -> str:
    """Where no setting is at fault, the right answer is an unknown cause in the right module."""
    return "module" if finding.module and not finding.is_named else finding.cause


def grade(case: Reported, found: LiveDiagnosis) -> str:
    if any(each.side not in (case.side, "unknown") for each in found.findings):
        return "wrong side"
    first = next(iter(found.findings), None)
    if first and (_named(first), first.side) == (case.cause, case.side) and case.words in first.evidence:
        return "right"
    return f"{first.cause}, side {first.side}" if first else "missed"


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


def with_key(checkpoints: models.Checkpoints, key: str, seed: int, rows: int = 64) -> System:
    """A run in bfloat16 in which `key`, one of those that a split names, is on. Any other text turns on none."""
    system = System(checkpoints, random.Random(seed), rows=rows, engine=Side(version=-1), trainer=Side(version=-1))
    system.records_routes = system.replays_routes = "routing_replay" in key
    if "fp32_lm_head" in key:
        system.engine.edits, system.trainer.edits = [use_fp32_lm_head], [use_fp32_lm_head]
    return system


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
