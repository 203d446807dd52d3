"""The time and memory of `tim doctor`, as a whole process: on a 1 GB capture, and with a real model.

python -m benchmarks.doctor.speed large [--tokens 2048]
python -m benchmarks.doctor.speed model [--model distilbert/distilgpt2]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hardware import describe
from tim_plugin import Trajectory, generate, score
from tim_plugin.cli.probe import PROMPTS
from tim_plugin.data.capture import capture_record, write_capture

# A child's peak memory starts at its parent's size unless the child reads its own.
DOCTOR = """
import sys
from tim_plugin.cli import main
main(sys.argv[1:])
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1], file=sys.stderr)
"""


def timed(name: str, *arguments: object) -> None:
    before, started = os.times(), time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", DOCTOR, "doctor", "--json", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    seconds, cpu = time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])
    result = json.loads(done.stdout)
    causes = ", ".join(finding["cause"] for finding in result["findings"]) or "healthy"
    memory = int(done.stderr.split()[-1]) * 1024 / 1e9
    print(
        f"{name}: {causes} (k3 {result['metrics']['tim/k3']:.1e}); {seconds:.0f} s, {cpu:.0f} s of CPU, {memory:.2f} GB"
    )


def large(folder: Path, tokens: int) -> None:
    """Only the size matters here, so the log-probs are random numbers."""
    rng, lines, path = np.random.default_rng(0), [], folder / "large.jsonl"
    for _ in range(256):
        rollout = -rng.exponential(1, tokens).astype(np.float32)
        trainer = rollout * rng.normal(1, 0.02, tokens).astype(np.float32)
        mask = [0] * (tokens // 8) + [1] * (tokens - tokens // 8)
        trajectory = Trajectory(rng.integers(150_000, size=tokens).tolist(), mask, rollout.tolist(), [0] * tokens)
        lines.append(
            json.dumps(capture_record(trajectory, trainer.tolist(), advantage=rng.normal()), separators=(",", ":"))
        )
    with path.open("w") as file:
        rows = 0
        while file.tell() < 1e9:
            file.writelines(f'{line[:-1]},"step":{rows // 256}}}\n' for line in lines)
            rows += len(lines)
    timed(f"{path.stat().st_size / 1e9:.2f} GB, {rows} rows of {tokens} tokens", path)


@torch.no_grad()
def with_model(folder: Path, name: str) -> None:
    """Both sides in bf16. Wrong weights are the slowest case, since every hypothesis is tried."""
    trainer, engine = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for _ in range(2))
    prompts = AutoTokenizer.from_pretrained(name)(list(PROMPTS) * 2)["input_ids"]

    def case(title: str, **sampling: Any) -> None:
        trajectories = generate(engine, prompts, 48, **sampling)
        pairs = zip(trajectories, score(trainer, trajectories), strict=True)
        write_capture(folder / "capture.jsonl", [capture_record(each, values.tolist()) for each, values in pairs])
        timed(f"{title}, capture alone", folder / "capture.jsonl")
        timed(f"{title}, with --model", folder / "capture.jsonl", "--model", name)

    case("healthy")
    case("engine at temperature 0.8", temperature=0.8)
    case("engine with top-k 50", top_k=50)
    weight = random.Random(0).choice([weight for weight in engine.parameters() if weight.dim() > 1][2:])
    weight.copy_(weight.roll(len(weight) // 2, 0))
    case("two shards of one matrix swapped in the engine")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["large", "model"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    print(describe())
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "large":
            large(Path(folder), args.tokens)
        else:
            with_model(Path(folder), args.model)


if __name__ == "__main__":
    main()
