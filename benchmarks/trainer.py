"""veRL's own FSDP2 worker on one GPU, with and without the plugin: the time and peak memory of each stage of a step.

python -m benchmarks.trainer [--model 1.7B]
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import meters
from benchmarks.hardware import describe
from tests.fixtures.models import build
from tests.fixtures.shapes import SIZES
from tim_plugin.cli import demo_task

# The shapes of Qwen3-0.6B, in which the head weighs more than in any larger model, Qwen3-1.7B, and a MoE of 1.1B.
_SMALL = replace(SIZES["cuda"].dense, hidden=1024, intermediate=3072)
MODELS = {
    "0.6B": _SMALL,
    "1.7B": SIZES["cuda"].dense,
    "MoE": replace(_SMALL, layers=12, intermediate=384, experts=48, top_k=8),
}
_FUSED = "@model.use_fused_kernels=true @model.fused_kernel_options.impl_backend="
ARMS = {
    "veRL": "",
    "auto": "+tim=auto",
    "veRL, fused in torch": f"{_FUSED}torch",
    "veRL, fused in Triton": f"{_FUSED}triton",
    "exact": "+tim=exact @rollout.name=tim",
}
_ROWS = 2
_REPEATS = 3


def _stages(folder: Path, line: str, tokens: int) -> dict[str, Callable[[], object]]:
    """Each micro-batch is one row, so that attention needs no mask."""
    from tests.fixtures.verl_worker import Trainer

    trainer = Trainer(folder, f"@actor.strategy=fsdp2 @actor.ppo_max_token_len_per_gpu={tokens} {line}")
    if trainer.tim:
        trainer.install()
    rows = trainer.rows([tokens] * _ROWS)
    return {"recompute": functools.partial(trainer.recompute, rows), "update": functools.partial(trainer.update, rows)}


def _measure(folder: Path, tokens: int, ready: Any, turn: Any, line: str) -> list[float]:
    """veRL patches classes for good, so each arm has a process. They start together, and are timed in turn."""
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    store = torch.distributed.HashStore()
    with contextlib.ExitStack() as stack:
        stack.callback(ready.wait)
        torch.distributed.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
        stages = _stages(folder, line, tokens)
        for stage in stages.values():
            stage()
        torch.cuda.empty_cache()
    with turn:
        seconds = meters.medians(stages, _REPEATS)
        peaks = [meters.peak_bytes(stage, "cuda") / 2**30 for stage in stages.values()]
        torch.cuda.empty_cache()
    return [*seconds.values(), *peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="0.6B", help="with random weights (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=8192, help="in a micro-batch (default: %(default)s)")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="the first is the baseline")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, context.Manager() as manager:
        folder = Path(name)
        demo_task.write_tiny_moe(folder)  # for its tokenizer
        build(MODELS[args.model], "cuda").save_pretrained(folder)
        torch.cuda.empty_cache()
        measure = functools.partial(_measure, folder, args.tokens, manager.Barrier(len(args.arms)), manager.Lock())
        with ProcessPoolExecutor(len(args.arms), context) as pool:
            futures = {arm: pool.submit(measure, ARMS[arm]) for arm in args.arms}
    found = {arm: future.result() for arm, future in futures.items() if not future.exception()}
    baseline = next(iter(found.values()), [])
    rows = [
        [arm, *(f"{value:.3f} ({value / stock:.2f})" for value, stock in zip(values, baseline, strict=True))]
        for arm, values in found.items()
    ]
    print(f"{_ROWS} micro-batches of {args.tokens:,} tokens on {describe('cuda')}")
    print(tabulate(rows, ["", "recompute, s", "update, s", "recompute, peak GiB", "update, peak GiB"]))
    for future in futures.values():
        future.result()


if __name__ == "__main__":
    main()
