"""Runs `main_ppo` on the tiny MoE with real engines, and reads back what happened."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tests.engines import tiny_moe
from tests.engines.launch import launch
from tests.engines.stacks import Stack
from tim_plugin.cli import demo_task
from tim_plugin.cli.demo import as_overrides, verl_command, verl_settings

TEMPERATURE, TOP_K = 0.7, 4
RECIPE = (
    "+tim=moe",
    "++tim.sampling_replay=true",
    f"actor_rollout_ref.rollout.temperature={TEMPERATURE}",
    f"actor_rollout_ref.rollout.top_k={TOP_K}",
    "actor_rollout_ref.rollout.top_p=0.9",
)


@dataclass(frozen=True)
class Training:
    folder: Path

    @property
    def socket_calls(self) -> set[str]:
        """Each as "METHOD HOST"."""
        return set((self.folder / "sockets.txt").read_text().splitlines())

    def metric(self, name: str) -> list[float]:
        """Its value at each step."""
        return [json.loads(line)["data"][name] for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def batch(self, step: int) -> list[dict[str, torch.Tensor]]:
        return torch.load(self.folder / f"batch{step}.pt")


def train(folder: Path, *stacks: Stack, steps: int, overrides: tuple[str, ...] = (), **environment: str) -> Training:
    settings: dict[str, Any] = verl_settings(folder, steps)
    settings["actor_rollout_ref.actor.optim.lr"] = 2e-3  # so that a missed sync would show
    for stack in stacks:
        settings |= stack.settings
    removals = [f"~{key}" for stack in stacks for key in stack.removed]
    command = verl_command(*RECIPE, *as_overrides(settings), *removals, *overrides)
    tiny_moe.write_model(folder / "model")
    demo_task.write_dataset(folder / "data.parquet", settings["data.train_batch_size"] * steps)
    launch(command, folder, *stacks, **environment)
    return Training(folder)
