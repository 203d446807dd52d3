"""What kept sets and top log-probs cost a rollout, on one of veRL's own servers as tests/engines runs it on a CPU."""

import argparse
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

from benchmarks.hardware import describe
from tests.fixtures.real_runs import ENGINES, environment, serve

_REQUESTS, _TOKENS, _ROLLOUT = 8, 32, "actor_rollout_ref.rollout"
# Whether each arm has the sets, and how many top log-probs.
_ARMS = {"neither": (False, 0), "kept sets": (True, 0), "top 128": (False, 128), "both": (True, 128)}


def measure(args: argparse.Namespace) -> None:
    import ray

    from tim_adapters.verl import workers
    from tim_plugin.cli.demo import as_overrides
    from tim_plugin.data.set_codec import decode_sets
    from tim_plugin.hf.loading import load_pretrained
    from tim_plugin.remote.draws import Recording

    stack = ENGINES[args.engine]
    settings = stack.settings | {"actor_rollout_ref.model.path": args.model, f"{_ROLLOUT}.load_format": "auto"}
    settings |= {f"{_ROLLOUT}.top_p": 0.9, f"+{_ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes": 1 << 28}
    launch, server = serve("+tim_platform=cpu", "+tim=[kept-set,score-centering]", *as_overrides(settings))
    install = importlib.import_module(f"tim_adapters.verl.engines.{args.engine}_draws").install
    prompt = load_pretrained("AutoTokenizer", args.model).encode("Explain why the sky is blue, step by step. First,")
    params = {"top_p": 0.9, "top_k": launch.get("rollout.top_k"), "logprobs": True, "ignore_eos": True}
    ask = functools.partial(server.generate.remote, prompt, params | {"max_tokens": _TOKENS})
    seconds: dict[str, list[float]] = {arm: [] for arm in _ARMS}
    fields: dict[str, list[dict[str, Any]]] = {}
    for repeat in range(args.repeats):
        for arm, (sets, top) in _ARMS.items():
            workers.call_each([server], install, Recording(sets, top))
            started = time.perf_counter()
            outputs = ray.get([ask(f"{arm}/{repeat}/{index}") for index in range(_REQUESTS)])
            seconds[arm].append(time.perf_counter() - started)
            fields[arm] = [output.extra_fields for output in outputs]
    rows, tokens = [], _REQUESTS * _TOKENS
    for arm, times in seconds.items():
        size = sum(len(text) for each in fields[arm] for name, text in each.items() if name.startswith("tim_"))
        ratios = [ours / plain for ours, plain in zip(times, seconds["neither"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([arm, f"{tokens / median(times):.0f}", f"{median(ratios):.2f}", spread, f"{size / tokens:.0f}"])
    kept = sum(len(decode_sets(each["tim_sets"]).ids) for each in fields["kept sets"]) / tokens
    print(f"\n{args.engine} on {describe()}; a set has {kept:.0f} tokens on average")
    print(tabulate(rows, ["recorded", "tokens/s", "time, as a ratio", "range", "bytes a token"], "github"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if "TIM_TEST_FOLDER" in os.environ:
        return measure(args)
    from transformers.utils import cached_file

    stack = ENGINES[args.engine]
    model = Path(cached_file(args.model, "model.safetensors")).parent
    with tempfile.TemporaryDirectory() as folder:  # the shims load when Python starts
        variables = environment(Path(folder), stack)
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--model", str(model)]
        subprocess.run(command, env=variables, cwd=folder, check=True)


if __name__ == "__main__":
    main()
