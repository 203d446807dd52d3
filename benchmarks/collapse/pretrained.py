"""The same training loop on a pretrained model, with the demo's task: repeat the digit in the prompt."""

import random
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.collapse import models
from benchmarks.collapse.grid import Run, Setting
from benchmarks.collapse.training import Trainer
from tim_plugin import Trajectory, generate
from tim_plugin.cli import demo_task
from tim_plugin.hf.loading import load_pretrained

MODEL = "distilbert/distilgpt2"
_ARMS = ("uncorrected-bf16", "uncorrected", "tis", "score-centering", "match-quantization")
RUNS = [Run("distilgpt2", "reinforce", arm, 101) for arm in _ARMS]
# The learning rate is the demo's for a pretrained model.
SETTING = Setting(steps=12, batch=32, reinforce_rate=3e-5, longest=demo_task.RESPONSE_TOKENS - 1, judge_every=6)
_JUDGED_PROMPTS = 64


class _Repeater(Trainer):
    def __init__(self, run: Run, setting: Setting, start: Path) -> None:
        super().__init__(run, setting, start)
        self.tokenizer = load_pretrained("AutoTokenizer", start)

    def prompts(self, number: int, count: int = 0) -> list[list[int]]:
        digits = random.Random(f"{self.run.seed}/{number}").choices("123", k=count or self.setting.batch)
        return [self.tokenizer.encode(f"Repeat this digit : {digit}") for digit in digits]

    def reward(self, prompt: list[int], sampled: Trajectory) -> float:
        answer = self.tokenizer.decode(sampled.token_ids[len(prompt) :], skip_special_tokens=True)
        return demo_task.compute_score(answer, self.tokenizer.decode(prompt[-1:]).strip())

    def judge(self) -> float:
        """The mean reward of the float32 weights."""
        prompts = self.prompts(0, _JUDGED_PROMPTS)
        return fmean(
            map(self.reward, prompts, generate(models.plain_copy(self.model), prompts, demo_task.RESPONSE_TOKENS))
        )


def train(run: Run, start: Path, setting: Setting = SETTING) -> dict[str, Any]:
    return _Repeater(run, setting, start).train()
