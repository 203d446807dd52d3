"""GRPO on SmolLM2-135M-Instruct with an FP8 rollout: uncorrected, `auto` and exact. Run it again to resume.

python -m benchmarks.collapse.grpo
"""

import argparse
import random
import re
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
# The task and the learning rate were chosen on others.
SEEDS = (201, 202, 203)
# Each digit is a token. A sum has up to three, and one more shows where it ends.
_ANSWER_TOKENS = 4


class _Adder(Trainer):
    """The prompt is "Answer: 47 + 38 = ". The reward is 1 for the sum, and 0 for anything else."""

    def __init__(self, run: Run, setting: Setting) -> None:
        super().__init__(run, setting, MODEL, ARMS[run.arm], torch.bfloat16)
        self._tokenizer = load_pretrained("AutoTokenizer", MODEL)
        self._judge = models.load(MODEL, torch.bfloat16)

    def prompts(self, number: int) -> list[list[int]]:
        return self._prompts(self.setting.batch // self.objective.group, f"{self.run.seed}/{number}")

    def _prompts(self, count: int, seed: str) -> list[list[int]]:
        rng = random.Random(seed)
        return [
            self._tokenizer.encode(f"Answer: {rng.randint(10, 99)} + {rng.randint(10, 99)} = ") for _ in range(count)
        ]

    def reward(self, prompt: list[int], sampled: Trajectory) -> float:
        terms = re.findall(r"\d+", self._tokenizer.decode(prompt))
        answer = re.match(r" ?([0-9]+)", self._tokenizer.decode(sampled.token_ids[len(prompt) :]))
        return float(answer is not None and int(answer[1]) == sum(map(int, terms)))

    def judge(self) -> float:
        """The mean reward of the trained weights, unquantised, on prompts that are the same in every run."""
        self._judge.load_state_dict(self.model.state_dict())
        prompts = self._prompts(self.setting.judged_prompts, "judge")
        return fmean(map(self.reward, prompts, generate(self._judge, prompts, _ANSWER_TOKENS)))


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
    parser.add_argument("--steps", type=int, default=30, help="a multiple of 10 (default: %(default)s)")
    parser.add_argument("--rate", type=float, default=5e-6, help="the learning rate (default: %(default)s)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    setting = Setting(args.steps, batch=32, grpo_rate=args.rate, longest=_ANSWER_TOKENS - 1, judge_every=10)
    store = Store(args.out, setting)
    runs = [Run("smollm2", "grpo", arm, seed) for seed in args.seeds for arm in args.arms]
    for run in runs:
        if not store.has(PRETRAINED, run):
            started = time.process_time()
            result = _Adder(run, store.setting).train()
            store.save(PRETRAINED, run, result | {"seconds": time.process_time() - started})
            print(f"{run.name}: judged", *(f"{score:.3f}" for score in result["judged"]), flush=True)
    print(report(store.results(PRETRAINED, runs)))


if __name__ == "__main__":
    main()
