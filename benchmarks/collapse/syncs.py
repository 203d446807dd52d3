"""The experiment's run with a fifth of its syncs lost or garbled, with and without the guard's repair."""

import argparse
import random
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from benchmarks.collapse import grid, models
from benchmarks.collapse.training import Trainer
from tim_plugin import fingerprint
from tim_plugin.data.record import RecordWriter
from tim_plugin.data.run_info import RunInfo
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.guard.alarms import Guard
from tim_plugin.guard.repair import Held
from tim_plugin.guard.weights.fingerprints import Fingerprint, of_engine
from tim_plugin.guard.weights.refresh import Joins

_FAULT_SHARE = 0.2
# For each arm: the recipe, the share of deliveries that fail, and whether the guard repairs them.
_ARMS = {
    "sound syncs, `tis`": ("tis", 0.0, False),
    "faulty syncs, uncorrected": ("uncorrected", _FAULT_SHARE, False),
    "faulty syncs, `tis`": ("tis", _FAULT_SHARE, False),
    "faulty syncs, `tis` and repair": ("tis", _FAULT_SHARE, True),
}


class FaultyTrainer(Trainer):
    """Its engine is in bf16. Each delivery fails by chance, a repair's too: half are lost, and half are garbled."""

    def __init__(self, run: grid.Run, setting: grid.Setting, start: Path, fault_share: float, repairs: bool) -> None:
        super().__init__(run, setting, start)
        self.deliveries = 0
        self.spoilt_batches = 0
        self._has_landed = False
        self.guard = Guard(False, RunInfo(1.0), None, RecordWriter(None))
        self.guard.incidents.listeners.clear()
        self._loader = WeightLoader(self.engine, None)
        self._fault_share = fault_share
        self._repairs = repairs
        self._version = -1
        self._chance = random.Random()

    def sync(self) -> None:
        self._version += 1
        self._chance.seed(f"{self.run.seed}/{self._version}")  # so that every arm loses the same first deliveries
        sent, held = self.resend(with_base=True)
        if self._repairs:
            self.guard.syncs.check(sent, held, self._version, self)
        self.spoilt_batches += not self._has_landed

    def resend(self, with_base: bool) -> tuple[Fingerprint, Held]:
        self.deliveries += 1
        weights = self.model.state_dict()
        draw = self._chance.random()
        self._has_landed = draw >= self._fault_share
        if self._has_landed:
            self._loader.load(weights.items())
        elif draw >= self._fault_share / 2:
            self._loader.load(self._garbled(weights))
        return fingerprint(weights), {"the engine": [of_engine(self.engine)]}

    def refresh_copies(self, joins: Joins) -> Held:
        """This engine derives none."""
        return {"the engine": [of_engine(self.engine)]}

    def reset_prefix_cache(self) -> None:
        """This engine keeps none between batches."""

    def _garbled(self, weights: dict[str, Tensor]) -> Iterable[tuple[str, Tensor]]:
        """The two halves of one projection trade places, as tensor-parallel shards can."""
        name = self._chance.choice([name for name in weights if name.endswith("_proj.weight")])
        return (weights | {name: weights[name].roll(len(weights[name]) // 2, 0)}).items()


def _train(arm: str, objective: str, seed: int, setting: grid.Setting, start: Path) -> dict[str, Any]:
    recipe, fault_share, repairs = _ARMS[arm]
    trainer = FaultyTrainer(grid.Run("moe", objective, recipe, seed), setting, start, fault_share, repairs)
    judged = trainer.train()["judged"]
    return {"final": fmean(judged[-2:]), "deliveries": trainer.deliveries, "spoilt": trainer.spoilt_batches}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collapse.syncs", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=grid.SEEDS)
    parser.add_argument("--objective", choices=grid.OBJECTIVES, default="reinforce")
    args = parser.parse_args()
    torch.set_num_threads(1)
    setting = grid.Setting()
    results: dict[str, list[dict[str, Any]]] = {arm: [] for arm in _ARMS}
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            models.write_start(Path(folder), "moe", seed, setting)
            for arm, runs in results.items():
                runs.append(_train(arm, args.objective, seed, setting, Path(folder)))
                print(f"seed {seed}, {arm}: {runs[-1]}", flush=True)
    rows = []
    for arm, runs in results.items():
        finals = [run["final"] for run in runs]
        deliveries = fmean(run["deliveries"] for run in runs) / setting.steps
        rows.append([arm, *finals, fmean(finals), sum(run["spoilt"] for run in runs), deliveries])
    heads = ["arm", *map(str, args.seeds), "mean", "batches from wrong weights", "syncs a step"]
    print(tabulate(rows, heads, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
