"""Starts real `python -m verl.trainer.main_ppo` runs on the CPU, watched by `spy`."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tim_plugin.cli import demo, demo_task

ROOT = Path(__file__).parents[2]
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
PROMPTS, SAMPLES, LEARNING_RATE = 4, 4, 0.05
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


@dataclass
class Run:
    folder: Path
    returncode: int
    log: str

    @property
    def steps(self):
        """What veRL's logger received at each step."""
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return {row["step"]: row["data"] for row in rows}

    @property
    def updates(self):
        """Each update's batch, and the weights before and after it."""
        return [torch.load(path) for path in sorted(self.folder.glob("update-*.pt"))]


def pip(*arguments):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, *offline], check=True)


def captures(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]


def train(folder, model, *overrides, steps=2, path=(), env=None, module=None, fails=False):
    shutil.copytree(model, folder / "model")
    demo_task.write_dataset(folder / "data.parquet", max(64, PROMPTS * steps))
    settings = demo.verl_settings(folder, steps) | {
        "data.train_batch_size": PROMPTS,
        f"{ROLLOUT}.n": SAMPLES,
        f"{ACTOR}.ppo_mini_batch_size": PROMPTS,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4,
        f"{ROLLOUT}.agent.agent_loop_config_path": Path(__file__).with_name("agent_loops.yaml"),
    }
    command = demo.verl_command(*demo.as_overrides(settings), *overrides)
    command[2] = module or command[2]
    environment = demo.verl_environment(folder / "metrics.jsonl") | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, *path))),
        "VERL_USE_EXTERNAL_MODULES": "tests.runs.spy",
        "SPY_FOLDER": str(folder),
        "RAY_DEDUP_LOGS": "0",
        "OMP_NUM_THREADS": "1",
    }
    log = folder / "verl.log"
    with log.open("w") as sink:
        process = subprocess.Popen(command, cwd=folder, env=environment | (env or {}), stdout=sink, stderr=sink)
        try:
            process.wait(timeout=1200)
        finally:
            process.terminate()
    run = Run(folder, process.returncode, re.sub(r"\x1b\[\d+m", "", log.read_text()))
    assert bool(run.returncode) == fails, f"{log} ends:\n{run.log[-6000:]}"
    return run
