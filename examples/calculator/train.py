"""Trains the calculator agent in veRL on the CPU. In a clone: python -m examples.calculator.train"""

import argparse
import sys
from pathlib import Path
from typing import Any

from examples.calculator import model
from tim_plugin import TimError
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


def main(folder: Path, steps: int = STEPS) -> int:
    print(f"Teaching a tiny model the form of a tool call, in {folder}", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").unlink(missing_ok=True)  # an earlier run's steps would be shown as this one's
    model.write_model(folder / "model")
    model.write_dataset(folder / "data.parquet", 8 * steps)
    command = demo.verl_command("+tim@tim=[moe,agent]", *demo.as_overrides(settings(folder, steps)))
    print(f"Starting veRL, which takes about a minute. Its output goes to {folder / 'verl.log'}", flush=True)
    try:
        for metrics in demo.train(command, folder):
            reward, turns, k3 = (metrics[name] for name in ("critic/score/mean", "num_turns/mean", "tim/k3"))
            step = metrics["step"]
            print(f"step {step:2}  reward {reward:.2f}  model turns {turns / 2:.2f}  k3 {k3:.1e}", flush=True)
    except TimError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m examples.calculator.train", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="tim-demo/calculator", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=STEPS, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}; expected at least 1")
    sys.exit(main(args.folder.absolute(), args.steps))
