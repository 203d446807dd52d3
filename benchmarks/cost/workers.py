"""The training workers: the metrics in each micro-batch's loss, and routing replay, from counts."""

from contextlib import nullcontext
from dataclasses import replace

import torch

from benchmarks.cost import batches
from benchmarks.cost.workload import MICRO_BATCH, WORKLOADS, Cost, Growth, Workload, gpu_seconds
from tests.fixtures.models import build
from tests.fixtures.shapes import SIZES
from tests.fixtures.traffic import Traffic, count
from tim_plugin import TimConfig, replay_routes
from tim_plugin.step.policy import PolicyStage

# Replay has to read the routes, so it is counted on the CPU: on so many tokens, of a narrow model.
_COUNTED_TOKENS = 256
# The recompute, the update, and the update's own recompute under gradient checkpointing.
_FORWARD_PASSES = 3


def _loss(tokens: int) -> Traffic:
    """Of a micro-batch of eight rows, padded to four times its real tokens."""
    stage = PolicyStage(TimConfig.model_validate({"corrections": {"tis": {}}}), clip_range=(0.8, 1.2))
    names = ("rollout_log_probs", "old_log_probs", "log_probs", "advantages", "mask")
    values = torch.empty(8, tokens // 2, device="meta")
    return count(lambda: stage(values, **dict.fromkeys(names, values)))


@torch.no_grad()
def _replay(workload: Workload, tokens: int) -> Traffic:
    """What it adds to a forward pass."""
    shape = replace(
        SIZES["cpu"].moe,
        layers=workload.shape.layers,
        intermediate=1,
        experts=workload.shape.experts,
        top_k=workload.shape.top_k,
    )
    model, ids = build(shape, "cpu").float(), torch.ones(1, tokens, dtype=torch.long)
    routes = batches.routes(workload.layout, tokens)[None]

    def forward(replays: bool) -> None:
        with replay_routes(model, routes) if replays else nullcontext():
            model(ids, use_cache=False)

    for layer in model.model.layers:  # what the experts cost depends on the routes, and is not replay's
        layer.mlp.experts.forward = lambda hidden, *_: hidden
    forward(True)  # the first call also looks the model over
    on, off = count(lambda: forward(True)), count(lambda: forward(False))
    return Traffic(on.moved - off.moved, on.flops - off.flops, on.calls - off.calls, on.reads - off.reads)


def costs(workload: Workload) -> list[Cost]:
    # Under model parallelism a GPU sees more micro-batches than its share. Groups are taken as large as an engine.
    micro_batches, loss = workload.tokens / workload.engines / MICRO_BATCH, _loss(MICRO_BATCH)
    basis = f"scaled to an H100 from counts: {micro_batches:.0f} micro-batches of {MICRO_BATCH:,} tokens"
    replay = _replay(workload, _COUNTED_TOKENS)
    replay.moved = replay.moved * MICRO_BATCH // _COUNTED_TOKENS
    passes = micro_batches * _FORWARD_PASSES
    held = 3 * MICRO_BATCH * workload.layout.token_bytes  # as given, as replayed, and the routers' own
    return [
        Cost(
            "trainer: metrics in the loss",
            gpu_seconds(loss) * micro_batches,
            loss.peak,
            loss.moved * micro_batches,
            basis,
        ),
        Cost(
            "routes: replay in the trainer",
            gpu_seconds(replay) * passes,
            held,
            replay.moved * passes,
            f"{basis}, three passes each",
        ),
    ]


def growth() -> list[Growth]:
    loss = (_loss(tokens).moved / 1e6 for tokens in (MICRO_BATCH, 10 * MICRO_BATCH))
    replay = (_replay(WORKLOADS[0], tokens).moved / 1e6 for tokens in (100, 1000))
    return [
        Growth("trainer: metrics in the loss", "tokens", "MB moved", *loss),
        Growth("routes: replay in the trainer", "tokens", "MB moved", *replay),
    ]
