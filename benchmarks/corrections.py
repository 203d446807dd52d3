"""TIS with k3 rejection and all metrics: `correct` beside veRL's own, in one run.

python -m benchmarks.corrections [--device cuda] [--profile]
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from benchmarks.hardware import describe
from tim_plugin import TimConfig, correct

ROWS, TOKENS, THRESHOLD = 512, 8192, 1e-3
CONFIG = TimConfig.model_validate({"corrections": {"tis": {}, "sequence_rejection": {"threshold": THRESHOLD}}})


def calls(rows: int, tokens: int, device: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Ours and veRL's on one batch: ragged rows, an int64 mask as veRL has it, and a tenth or so rejected."""
    torch.manual_seed(0)
    rollout = -torch.rand(rows, tokens, device=device) * 3
    noise = torch.randn_like(rollout) * torch.linspace(0.01, 0.048, rows, device=device)[:, None]
    old = (rollout + noise).clamp(max=0)
    mask = (torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (rows, 1))).long().to(device)
    return (
        lambda: correct(CONFIG, rollout_log_probs=rollout, old_log_probs=old, mask=mask),
        lambda: compute_rollout_correction_and_rejection_mask(
            old, rollout, mask, rollout_is="token", rollout_rs="seq_mean_k3", rollout_rs_threshold=THRESHOLD
        ),
    )


def median_seconds(functions: list[Callable[[], Any]], rounds: int) -> list[float]:
    """Interleaved, so that a change in the machine's load reaches all alike. Each call ends by reading its metrics."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, samples in zip(functions, times, strict=True):
            started = time.perf_counter()
            function()
            samples.append(time.perf_counter() - started)
    return [statistics.median(samples[1:]) for samples in times]


def peak_bytes(function: Callable[[], Any]) -> int:
    """The most tensor memory alive at once during a call, results included, from the allocator's own events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--profile", action="store_true", help="also print where our time goes")
    args = parser.parse_args()
    print(describe(args.device))

    ours, theirs = calls(ROWS, TOKENS, args.device)
    result, (weights, kept, _) = ours(), theirs()
    torch.testing.assert_close(result.weights, weights.batch["rollout_is_weights"] * kept)
    our_time, their_time = median_seconds([ours, theirs], args.rounds)
    our_memory, their_memory = (peak_bytes(function) / (ROWS * TOKENS * 4) for function in (ours, theirs))
    print(f"{ROWS} x {TOKENS}, same weights from both, {result.metrics['tim/rejected_sequence_ratio']:.0%} rejected")
    print(f"time    ours {our_time * 1e3:.1f} ms, veRL {their_time * 1e3:.0f} ms: {their_time / our_time:.1f}x as fast")
    print(f"memory  ours {our_memory:.1f} inputs, veRL {their_memory:.1f}: {our_memory / their_memory:.2f} of it")

    for shapes in ((ROWS, TOKENS), (10 * ROWS, TOKENS)), ((ROWS, TOKENS), (ROWS, 10 * TOKENS)):
        small, large = median_seconds([calls(*shape, args.device)[0] for shape in shapes], args.rounds)
        print(f"scaling {shapes[0]} to {shapes[1]}: {large / small:.1f}x the time")
    if args.profile:
        with torch.profiler.profile() as profile:
            ours()
        print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=15))


if __name__ == "__main__":
    main()
