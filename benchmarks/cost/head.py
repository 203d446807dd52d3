"""What the float32 head adds to a step over veRL's fused path, from counts on the meta device. Less is negative."""

import functools

import torch

from benchmarks.cost.workload import Cost, Growth, Workload, gpu_seconds
from tests.fixtures.head_paths import BLOCKS, STOCK, TOKENS, Work, traffic
from tests.fixtures.traffic import Traffic, count
from tim_plugin.align.head import fp32_linear

_TRAINING: tuple[Work, ...] = ("recompute", "update")
# Sequences that an engine decodes at once: vLLM's default limit.
_DECODING_BATCH = 256


def costs(workload: Workload) -> list[Cost]:
    hidden, vocabulary = workload.shape.hidden, workload.shape.vocabulary
    found, batches = [], workload.tokens / workload.gpus / TOKENS
    for work in _TRAINING:
        ours, stock = (traffic(path, work, hidden, TOKENS, vocabulary) for path in (BLOCKS, STOCK))
        basis = f"a micro-batch of {TOKENS:,} tokens, less veRL's fused path, times {batches:.1f} for each GPU"
        found.append(_added(f"float32 head, {work}", ours, stock, batches, basis))

    # The longest row takes a step for each of its tokens, however few others are left beside it.
    sampled = workload.sampled / workload.engines
    steps = max(workload.longest, sampled / _DECODING_BATCH)
    batch = max(1, round(sampled / steps))
    ours, stock = (_decoding(wide, batch, hidden, vocabulary // workload.engine_ranks) for wide in (True, False))
    basis = f"a rank's shard for the mean batch of {batch}, less a bf16 head, times {steps:,.0f} steps in a CUDA graph"
    return [*found, _added("float32 head, decoding", ours, stock, steps, basis)]


def _added(part: str, ours: Traffic, stock: Traffic, times: float, basis: str) -> Cost:
    seconds, moved = gpu_seconds(ours) - gpu_seconds(stock), ours.moved - stock.moved
    return Cost(part, seconds * times, ours.peak - stock.peak, moved * times, f"scaled to an H100 from counts: {basis}")


def _decoding(wide: bool, batch: int, hidden: int, vocabulary: int) -> Traffic:
    """Up to float32 logits, which a sampler needs from either head."""
    states, weight = (torch.empty(rows, hidden, dtype=torch.bfloat16, device="meta") for rows in (batch, vocabulary))
    project = functools.partial(fp32_linear if wide else torch.nn.functional.linear, states, weight)
    project()  # the first call also asks what the device can do
    found = count(lambda: project().float())
    found.calls.clear()  # a graph's launches cost the host nothing
    return found


def growth() -> list[Growth]:
    usual, tenfold = (traffic(BLOCKS, "update", 2048, tokens) for tokens in (TOKENS, 10 * TOKENS))
    small, large = (_decoding(True, batch, 2048, 151_936) for batch in (32, 320))
    return [
        Growth("float32 head, update", "tokens", "GB moved", usual.moved / 1e9, tenfold.moved / 1e9),
        Growth("float32 head, update", "tokens", "GB at the peak", usual.peak / 1e9, tenfold.peak / 1e9),
        Growth("float32 head, decoding", "sequences", "GB moved", small.moved / 1e9, large.moved / 1e9),
    ]
