"""Runs of the collapse experiment whose harm has a known cause. veRL's own logger writes their console logs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from transformers.utils import logging
from verl.utils.tracking import Tracking

from benchmarks.collapse import models
from benchmarks.collapse.grid import Run, Setting
from benchmarks.collapse.training import Trainer
from tim_plugin import Trajectory, generate
from tim_plugin.engine.offline import teacher_force

HARM_STEP = 30


@dataclass(frozen=True)
class Case:
    """An arm of the experiment, and what is done to it from `HARM_STEP` on.

    Attributes:
        rate_jump: multiplies the learning rate at once, and `rate_growth` at every step.
        drift: the engine's matrices gain this share of their own deviation at every step, in one fixed direction.
        sync_every: the engine is sent the weights only at such steps.
    """

    cause: Literal["mismatch", "learning rate", "none"]
    arm: str = "uncorrected-bf16"
    model: str = "dense"
    steps: int = 60
    rate_jump: float = 1
    rate_growth: float = 1
    drift: float = 0
    sync_every: int = 1


CASES = {
    "int4": Case("mismatch", "uncorrected", "moe", 160),
    "int4-bypass": Case("mismatch", "bypass", steps=100),
    "drift": Case("mismatch", drift=0.01, steps=80),
    "rare-syncs": Case("mismatch", sync_every=15, steps=90),
    "rate-jump": Case("learning rate", rate_jump=20, steps=45),
    "rate-jump-moe": Case("learning rate", model="moe", rate_jump=20, steps=45),
    "rate-jump-fp8": Case("learning rate", "uncorrected-fp8", rate_jump=20, steps=45),
    "rate-ramp": Case("learning rate", rate_growth=1.12),
    "rate-ramp-moe": Case("learning rate", model="moe", rate_growth=1.12),
    "rate-ramp-int4-tis": Case("learning rate", "tis", rate_growth=1.12),
    "sound": Case("none"),
}


class _HarmedTrainer(Trainer):
    def __init__(self, case: Case, seed: int, start: Path) -> None:
        super().__init__(Run(case.model, "reinforce", case.arm, seed), Setting(), start)
        self._case = case
        self._harmed_steps = -1
        self._measured: dict[str, float] = {}

    def step(self, number: int) -> dict[str, float]:
        self._harmed_steps = number - HARM_STEP
        if self._harmed_steps >= 0:
            factor = self._case.rate_jump * self._case.rate_growth**self._harmed_steps
            self._optimizer.param_groups[0]["lr"] = self.setting.reinforce_rate * factor
        metrics = super().step(number)
        shared = {name: metrics[name] for name in ("critic/score/mean", "actor/grad_norm")}
        return self._measured | shared | {"rollout_corr/kl": metrics["tim/k1"], "rollout_corr/k3_kl": metrics["tim/k3"]}

    def sample(self, prompts: list[list[int]], seed: int) -> list[Trajectory]:
        if self._harmed_steps < 0 or self._harmed_steps % self._case.sync_every == 0:
            self._loader.load(self._sent_weights())
        sampled = generate(self.engine, prompts, self.setting.longest + 1, seed=seed)
        self._measured = self._measure(sampled)
        return sampled

    def _sent_weights(self) -> Iterator[tuple[str, Tensor]]:
        size = self._case.drift * max(self._harmed_steps, 0)
        generator = torch.Generator().manual_seed(self.run.seed)
        for name, weight in self.model.state_dict().items():
            if size and weight.dim() > 1:
                weight = weight + size * weight.std() * torch.randn(weight.shape, generator=generator)
            yield name, weight

    @torch.no_grad()
    def _measure(self, sampled: list[Trajectory]) -> dict[str, float]:
        """What veRL logs and the experiment does not."""
        entropies = []
        differences = []
        for logits, trajectory in zip(teacher_force(self.model, sampled), sampled, strict=True):
            places = torch.tensor(trajectory.mask).nonzero()[:, 0]
            policy = torch.distributions.Categorical(logits=logits[places - 1], validate_args=False)
            trainer = policy.log_prob(torch.tensor(trajectory.token_ids)[places])
            engine = torch.tensor(trajectory.rollout_log_probs)[places]
            entropies.append(policy.entropy())
            differences.append((trainer.exp() - engine.exp()).abs())
        return {
            "actor/entropy": float(torch.cat(entropies).mean()),
            "training/rollout_probs_diff_mean": float(torch.cat(differences).mean()),
            "response_length/mean": sum(map(len, entropies)) / len(sampled),
        }


def train(folder: Path, seeds: Sequence[int], names: Sequence[str]) -> None:
    """Writes `CASE.SEED.log` for each run that the folder lacks."""
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    for seed in seeds:
        for name in names:
            log = folder / f"{name}.{seed}.log"
            if not log.exists():
                _train(CASES[name], seed, log)
                print(log, flush=True)


def _train(case: Case, seed: int, log: Path) -> None:
    start = log.parent / "models" / f"{case.model}.{seed}"
    if not start.exists():
        models.write_start(start, case.model, seed, Setting())
    trainer = _HarmedTrainer(case, seed, start)
    tracking = Tracking("postmortem", log.stem, ["console"])
    partial = log.with_suffix(".partial")
    with partial.open("w") as file, contextlib.redirect_stdout(file):
        for number in range(1, case.steps + 1):
            tracking.log(trainer.step(number), number)
    partial.rename(log)
