"""Real `python -m verl.trainer.main_ppo` runs on the CPU, and what they leave behind."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.launcher import ROOT, environment, launch, output
from tim_plugin.cli import demo, demo_task

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
PROMPTS, SAMPLES, LEARNING_RATE = 4, 4, 0.05
SMALL = {
    "data.train_batch_size": PROMPTS,
    f"{ROLLOUT}.n": SAMPLES,
    f"{ACTOR}.ppo_mini_batch_size": PROMPTS,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4,
    f"{ROLLOUT}.agent.agent_loop_config_path": ROOT / "tests" / "runs" / "agent_loops.yaml",
}
# A float32 trainer under plain SGD, whose update is the gradient itself, beside a rollout with a large mismatch.
CHECKABLE = (
    f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32",
    f"{ACTOR}.optim.optimizer=SGD",
    f"{ACTOR}.optim.lr={LEARNING_RATE}",
    f"{ACTOR}.optim.weight_decay=0",
    f"{ACTOR}.optim.clip_grad=1e9",
    f"{ROLLOUT}.quantization=int4",
)
# The same samples in every run: seeded by their place in the data, and decoded one at a time.
REPEATABLE = (f"{ROLLOUT}.agent.default_agent_loop=seeded", f"{ROLLOUT}.max_num_seqs=1")


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def log(self):
        return output(self.folder)

    @property
    def steps(self):
        """What veRL's logger received at each step."""
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return {row["step"]: row["data"] for row in rows}

    def metric(self, name):
        """Its value at each step."""
        return [metrics[name] for metrics in self.steps.values()]

    @property
    def updates(self):
        """Each update's batch, and the weights before and after it, as `tests.runs.spy` saved them."""
        return [torch.load(path) for path in sorted(self.folder.glob("update-*.pt"))]

    def batch(self, step):
        """As `tests.runs.wrong_routes` saved it."""
        return torch.load(self.folder / f"batch{step}.pt")

    @property
    def socket_calls(self):
        """Each as "METHOD HOST"."""
        return set((self.folder / "sockets.txt").read_text().splitlines())


def captures(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]


def diagnoses(folder):
    """The live ones, in the order of their steps."""
    files = sorted(folder.glob("anomalies/diagnosis-*.jsonl"))
    return [json.loads(path.read_text().splitlines()[0])["diagnosis"] for path in files]


def train(folder, model, *overrides, steps=2, settings=SMALL, prompts=64, **options):
    """The demo's task, on a copy of the model."""
    shutil.copytree(model, folder / "model")
    settings = demo.verl_settings(folder, steps) | settings
    demo_task.write_dataset(folder / "data.parquet", max(prompts, PROMPTS * steps))
    return main_ppo(folder, settings, *overrides, **options)


def main_ppo(folder, settings, *overrides, stacks=(), watchers=("spy",), main=None, path=(), env=None, fails=False):
    """`watchers` are modules of `tests.runs`, which veRL imports in every process."""
    for stack in stacks:
        settings = settings | stack.settings
    removals = [f"~{key}" for stack in stacks for key in stack.removed]
    command = demo.verl_command(*demo.as_overrides(settings), *removals, *overrides)
    command[2] = main or command[2]
    variables = {"VERL_USE_EXTERNAL_MODULES": ",".join(f"tests.runs.{name}" for name in watchers), **(env or {})}
    launch(command, folder, environment(folder, *stacks, path=path, **variables), fails)
    return Run(folder)
