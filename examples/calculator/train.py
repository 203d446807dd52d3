"""Trains the calculator agent in veRL on the CPU. In a clone: python -m examples.calculator.train [FOLDER]"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from examples.calculator import model
from tim_plugin.cli import demo

STEPS = 12


def settings(folder: Path, steps: int) -> dict[str, Any]:
    """What this task changes in the demo's GRPO run."""
    return demo.verl_settings(folder, steps) | {
        "++tim.agent.function": f"{Path(__file__).with_name('agent.py')}:agent",
        "++tim.capture.dir": folder / "captures",
        "data.max_prompt_length": 32,
        "data.max_response_length": 64,
        "actor_rollout_ref.actor.optim.lr": 4e-4,
    }


def main(folder: Path) -> int:
    print(f"Teaching a tiny model the form of a tool call, in {folder}", flush=True)
    model.write_model(folder / "model")
    model.write_dataset(folder / "data.parquet", 8 * STEPS)
    command = demo.verl_command("+tim=[moe,agent]", *demo.as_overrides(settings(folder, STEPS)))
    print(f"Training for {STEPS} steps, about two minutes. veRL's output goes to {folder / 'verl.log'}", flush=True)
    metrics = folder / "metrics.jsonl"
    with (folder / "verl.log").open("w") as log:
        if code := subprocess.call(command, env=demo.verl_environment(metrics), stdout=log, stderr=log):
            return code
    for row in map(json.loads, metrics.read_text().splitlines()):
        reward, turns, k3 = (row["data"][name] for name in ("critic/score/mean", "num_turns/mean", "tim/k3"))
        print(f"step {row['step']:2}  reward {reward:.2f}  model turns {turns / 2:.2f}  k3 {k3:.1e}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "tim-demo/calculator").absolute()))
