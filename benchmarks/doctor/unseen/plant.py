"""Runs one step of each case, and writes its capture and its label."""

import functools
import json
import random
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.doctor.unseen.cases import CASES, Case
from benchmarks.doctor.unseen.checkpoints import MAKERS, Checkpoint
from benchmarks.doctor.unseen.labels import ANSWER, CAPTURE, Label, select
from benchmarks.doctor.unseen.sides import Engine, Rollout, Trainer
from benchmarks.doctor.unseen.texts import PROMPTS

_PROMPTS = 6
_GROUP_SIZE = 2
Record = dict[str, Any]


def plant(folder: Path, only: Sequence[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    @functools.cache
    def checkpoint_of(name: str) -> Checkpoint:
        torch.manual_seed(0)
        return MAKERS[name](folder / "models" / name)

    healthy: dict[str, str] = {}
    print("| case | tokens | k3 | its control's k3 |\n|---|---|---|---|")
    for name in select(CASES, only):
        case = CASES[name]
        checkpoint = checkpoint_of(case.checkpoint)
        records = _run(case, checkpoint)
        _write(folder / name, case, checkpoint, records)
        tokens = sum(sum(record["mask"]) for record in records)
        k3 = f"{_k3(records):.2g}"
        if case.fault is None:
            healthy[case.checkpoint] = k3
        print(f"| {name} | {tokens} | {k3} | {healthy.get(case.checkpoint, '')} |", flush=True)


@torch.no_grad()
def _run(case: Case, checkpoint: Checkpoint) -> list[Record]:
    seed = zlib.crc32(case.name.encode())
    rng = random.Random(seed)
    torch.manual_seed(seed)
    engine_class = case.fault if case.fault and issubclass(case.fault, Engine) else Engine
    trainer_class = case.fault if case.fault and issubclass(case.fault, Trainer) else Trainer
    engine = engine_class(checkpoint, case.temperature)
    prompts = [_encode(text, engine) for text in rng.sample(PROMPTS, _PROMPTS) for _ in range(_GROUP_SIZE)]
    rollouts = engine.generate(prompts)
    scores = trainer_class(checkpoint, case.temperature).score(rollouts)
    settings = {
        "step": checkpoint.version + 1,
        "trainer_version": checkpoint.version,
        "max_lag": 0,
        "temperature": case.temperature,
        "top_p": 1.0,
        "top_k": 0,
        "fp32_lm_head": checkpoint.fp32_lm_head,
    }
    return [
        _record(rollout, trainer, checkpoint.version) | settings | {"id": str(index), "advantage": rng.gauss(0, 1)}
        for index, (rollout, trainer) in enumerate(zip(rollouts, scores, strict=True))
    ]


def _encode(text: str, engine: Engine) -> list[int]:
    if engine.checkpoint.is_chat:
        messages = [{"role": "system", "content": "Continue the text."}, {"role": "user", "content": text}]
        text = engine.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return engine.tokenizer.encode(text, add_special_tokens=False)


def _record(rollout: Rollout, trainer_log_probs: list[float], version: int) -> Record:
    unsampled = [None] * len(rollout.prompt)
    return {
        "format": 1,
        "token_ids": rollout.prompt + rollout.response,
        "mask": [0] * len(rollout.prompt) + [1] * len(rollout.response),
        "rollout_log_probs": [*unsampled, *rollout.log_probs],
        "trainer_log_probs": [*unsampled, *trainer_log_probs],
        "weight_versions": [*unsampled, *[version] * len(rollout.response)],
        "turns": [len(rollout.prompt)],
    }


def _write(folder: Path, case: Case, checkpoint: Checkpoint, records: list[Record]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ANSWER).unlink(missing_ok=True)
    (folder / CAPTURE).write_text("".join(json.dumps(record, allow_nan=False) + "\n" for record in records))
    model = checkpoint.adapter or checkpoint.weights
    earlier = [checkpoint.start] if checkpoint.start else []
    Label(case.report, case.side, list(case.causes), model, earlier).save(folder)


def _k3(records: list[Record]) -> float:
    differences = [
        trainer - rollout
        for record in records
        for trainer, rollout in zip(record["trainer_log_probs"], record["rollout_log_probs"], strict=True)
        if rollout is not None
    ]
    log_ratio = torch.tensor(differences, dtype=torch.float64)
    return float((log_ratio.expm1() - log_ratio).mean())
