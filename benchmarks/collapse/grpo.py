"""GRPO on SmolLM2-135M-Instruct with an FP8 rollout: uncorrected, `auto` and exact. Run it again to resume.

python -m benchmarks.collapse.grpo
"""

import argparse
import random
import time
from pathlib import Path
from statistics import fmean

import torch
from tabulate import tabulate

from benchmarks.collapse import analysis, models
from benchmarks.collapse.grid import Arm, Run, Setting
from benchmarks.collapse.store import PRETRAINED, Store
from benchmarks.collapse.training import Trainer
from tim_plugin import Trajectory, generate
from tim_plugin.hf.loading import load_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARMS = {
    "uncorrected": Arm("monitor", "fp8_block"),
    # What `auto` turns on for a dense model with a quantised rollout.
    "auto": Arm("dense,match-quantization", "fp8_block"),
    "exact": Arm("exact", None),
}
SEEDS = (101, 102, 103)
_SHORTEST = 4


class _Sorter(Trainer):
    """The prompt is "Sorted 5294:", and the reward is the share of the places at which the answer has "2459"."""

    def __init__(self, run: Run, setting: Setting) -> None:
        super().__init__(run, setting, MODEL, ARMS[run.arm], torch.bfloat16)
        self._tokenizer = load_pretrained("AutoTokenizer", MODEL)
        self._judge = models.load(MODEL, torch.bfloat16)

    def prompts(self, number: int) -> list[list[int]]:
        return self._prompts(self.setting.batch // self.objective.group, f"{self.run.seed}/{number}")

    def _prompts(self, count: int, seed: str) -> list[list[int]]:
        rng = random.Random(seed)
        lengths = (rng.randint(_SHORTEST, self.setting.longest) for _ in range(count))
        return [self._tokenizer.encode(f"Sorted {''.join(rng.choices('0123456789', k=size))}:") for size in lengths]

    def reward(self, prompt: list[int], sampled: Trajectory) -> float:
        expected = sorted(filter(str.isdigit, self._tokenizer.decode(prompt)))
        answer = self._tokenizer.decode(sampled.token_ids[len(prompt) :]).lstrip()
        return sum(map(str.__eq__, expected, answer)) / len(expected)

    def judge(self) -> float:
        """The mean reward of the trained weights, unquantised, on prompts that are the same in every run."""
        self._judge.load_state_dict(self.model.state_dict())
        prompts = self._prompts(self.setting.judged_prompts, "judge")
        return fmean(map(self.reward, prompts, generate(self._judge, prompts, self.setting.longest + 1)))


def report(results: analysis.Results) -> str:
    def interval(values: list[float]) -> str:
        return "{:.3f} ± {:.3f}".format(*analysis.estimate(values)) if values else ""

    rows = []
    for arm in dict.fromkeys(run.arm for run in results):
        runs = analysis.select(results, arm=arm).values()
        gains = [] if arm == "uncorrected" else analysis.differences(results, arm, "uncorrected")
        finals = [analysis.final(result) for result in runs]
        k3 = fmean(step["tim/k3"] for result in runs for step in result["steps"])
        before = fmean(result["judged"][0] for result in runs)
        by_seed = ", ".join(f"{score:.3f}" for score in finals)
        rows.append([arm, f"{before:.3f}", interval(finals), by_seed, interval(gains), f"{k3:.2g}"])
    headers = ["arm", "before RL", "final score", "by seed", "minus uncorrected", "k3"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="outputs/grpo", help="default: %(default)s")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="default: %(default)s")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--steps", type=int, default=50, help="a multiple of 10 (default: %(default)s)")
    parser.add_argument("--rate", type=float, default=2e-5, help="the learning rate (default: %(default)s)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    store = Store(args.out, Setting(steps=args.steps, batch=32, grpo_rate=args.rate, longest=7, judge_every=10))
    runs = [Run("smollm2", "grpo", arm, seed) for seed in args.seeds for arm in args.arms]
    for run in runs:
        if not store.has(PRETRAINED, run):
            started = time.process_time()
            result = _Sorter(run, store.setting).train()
            store.save(PRETRAINED, run, result | {"seconds": time.process_time() - started})
            print(f"{run.name}: judged", *(f"{score:.3f}" for score in result["judged"]), flush=True)
    print(report(store.results(PRETRAINED, runs)))


if __name__ == "__main__":
    main()
