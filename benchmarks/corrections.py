"""TIS with k3 rejection and all metrics: `correct` beside veRL's own, in one run.

python -m benchmarks.corrections [--device cuda] [--profile]

Much of veRL's time is page faults, whose cost differs between machines. glibc spares it nearly all of them with
MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000, which gives the least favourable ratio.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from benchmarks.hardware import describe
from benchmarks.meters import medians, peak_bytes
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
    print(f"{ROWS} x {TOKENS}, same weights from both, {result.metrics['tim/rejected_sequence_ratio']:.0%} rejected")
    our_time, their_time = medians({"ours": ours, "veRL": theirs}, args.rounds).values()
    our_memory, their_memory = (peak_bytes(call, args.device) / (ROWS * TOKENS * 4) for call in (ours, theirs))
    rows = [
        ["time, ms", our_time * 1e3, their_time * 1e3, our_time / their_time],
        ["peak memory, in inputs", our_memory, their_memory, our_memory / their_memory],
    ]
    print(tabulate(rows, ["", "ours", "veRL", "ratio"], floatfmt=".3g"))

    for shape in (10 * ROWS, TOKENS), (ROWS, 10 * TOKENS):
        small, large = medians({"small": ours, "large": calls(*shape, args.device)[0]}, args.rounds).values()
        print(f"scaling {(ROWS, TOKENS)} to {shape}: {large / small:.1f}x the time")
    if args.profile:
        with torch.profiler.profile() as profile:
            ours()
        print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=15))


if __name__ == "__main__":
    main()
