"""The files that the commands read. Each is written once, and kept in the folder."""

import functools
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.doctor.postmortem.speed import WRITERS
from tim_plugin import Trajectory, generate, score
from tim_plugin.cli.probe import load_prompts
from tim_plugin.data.capture import capture_record, write_capture
from tim_plugin.hf.loading import load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The engine's sampling. No trial reproduces swapped shards in a middle layer, so that one has every cause tried.
FAULTS: dict[str, dict[str, Any]] = {
    "healthy": {},
    "temperature": {"temperature": 0.8},
    "top-k": {"top_k": 50},
    "swapped-shards": {},
}
_ROWS_IN_A_STEP = 256


def _kept(write: Callable[..., None]) -> Callable[..., Path]:
    @functools.wraps(write)
    def path_of(folder: Path, *sizes: object) -> Path:
        path = folder / "-".join([write.__name__, *map(str, sizes)])
        if not path.exists():
            write(partial := folder / "partial", *sizes)
            partial.rename(path)
        return path

    return path_of


@_kept
def random_capture(path: Path, steps: int, tokens: int) -> None:
    """Only the size matters here, so the log-probs are random numbers."""
    rng = np.random.default_rng(0)
    mask = [0] * (tokens // 8) + [1] * (tokens - tokens // 8)
    lines = []
    for _ in range(_ROWS_IN_A_STEP):
        rollout = -rng.exponential(1, tokens).astype(np.float32)
        trainer = rollout * rng.normal(1, 0.02, tokens).astype(np.float32)
        trajectory = Trajectory(rng.integers(150_000, size=tokens).tolist(), mask, rollout.tolist())
        record = capture_record(trajectory, trainer.tolist(), advantage=rng.normal())
        lines.append(json.dumps(record, separators=(",", ":")))
    with path.open("w") as file:
        for step in range(steps):
            file.writelines(f'{line[:-1]},"step":{step}}}\n' for line in lines)


@_kept
@torch.no_grad()
def sampled_capture(path: Path, fault: str, rows: int, prompt_repeats: int) -> None:
    """Both sides are in bf16."""
    trainer = load_model(MODEL, torch.bfloat16)
    engine = load_model(MODEL, torch.bfloat16)
    if fault == "swapped-shards":
        weight = random.Random(0).choice([weight for weight in engine.parameters() if weight.dim() > 1][2:])
        weight.copy_(weight.roll(len(weight) // 2, 0))
    prompts = [prompt * prompt_repeats for prompt in load_prompts(MODEL, None, rows, trust_remote_code=False)]
    records = []
    for index, trajectory in enumerate(generate(engine, prompts, 64, **FAULTS[fault])):
        [trainer_log_probs] = score(trainer, [trajectory])
        records.append(capture_record(trajectory, trainer_log_probs.tolist(), advantage=(-1.0) ** index))
    write_capture(path, records)


@_kept
def console_log(path: Path, steps: int) -> None:
    with path.open("wb") as file:
        file.writelines(itertools.islice(WRITERS["console"](), steps))
