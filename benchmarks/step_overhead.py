"""The share of a real veRL step that the plugin's own code takes, with TIS, rejection, OPSM and captures on.

python -m benchmarks.step_overhead [--model distilbert/distilgpt2]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.hardware import describe
from tim_plugin.cli import main as tim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: the demo's tiny MoE")
    parser.add_argument("--steps", default="6")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = ["--model", args.model] if args.model else []
        recipe = ["--recipe", "[tis,opsm]", "++tim.corrections.sequence_rejection.threshold=0.05"]
        if tim(["demo", "--out", folder, "--steps", args.steps, *model, *recipe, "++tim.guard=none"]):
            raise SystemExit(1)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line)["data"] for line in lines[1:]]  # the first step warms up
    ours, whole = (statistics.median(step[key] for step in steps) for key in ("tim/seconds", "timing_s/step"))
    print(f"\n{describe()}\nplugin {ours * 1e3:.0f} ms of a {whole:.2f} s step: {ours / whole:.2%}")


if __name__ == "__main__":
    main()
