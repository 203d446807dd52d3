"""Proves on the user's own model and hardware that the engine and the trainer agree, or names where they part."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.types import Device

from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.graphs import Graphs
from tim_plugin.engine.offline import padded_inputs, score_logits
from tim_plugin.engine.runner import Runner
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.errors import TimError
from tim_plugin.exact.model import kernels_of
from tim_plugin.exact.scores import LogitMask
from tim_plugin.hf.dropout import without_dropout
from tim_plugin.hf.types import Model
from tim_plugin.serve.traces import FingerprintTrace, tracing

# Across the kernels' tiles and the cache's blocks. All are cut from one text, so the longer ones share a prefix.
_PROMPT_LENGTHS = (67, 1, 21, 6)
NEW_TOKENS = 4
_STEP_TOKENS = 41


@dataclass
class TracedRollout:
    """What an engine sampled, and what its modules returned on the way."""

    trajectories: list[Trajectory]
    trace: FingerprintTrace
    temperature: float = 1.0


@torch.no_grad()
def self_test(model: Model, stages: Sequence[str | torch.device] = ()) -> TracedRollout:
    """Raise unless chunked, batched, cached decoding gives the bits of a padded pass and of a packed one."""
    evidence = _sample(model, stages)
    if len(stages) < 2:  # a split model runs only in the engine, and meets its trainer in `check_trainer`
        with without_dropout(model):
            check_trainer(model, evidence)
    return evidence


@torch.no_grad()
def check_trainer(model: Model, evidence: TracedRollout, device: Device = None, mask: LogitMask | None = None) -> None:
    """Raise unless `model`, which may be another copy in another process, reproduces `evidence`.

    `mask` has the tokens that the engine never samples.
    """
    trajectories = evidence.trajectories
    device = device or model.device
    padded = padded_inputs(trajectories, device)
    lengths = list(map(len, trajectories))
    real = padded["attention_mask"].bool()
    packed = {"input_ids": padded["input_ids"][real][None], "position_ids": (real.cumsum(1) - 1)[real][None]}
    for layout, inputs in (("padded", padded), ("packed", packed)):
        with tracing(model) as trace:
            logits = model(**inputs, use_cache=False).logits
        sides = f"the engine and the trainer's {layout} batch"
        evidence.trace.require_within(trace, sides)
        by_row = logits if layout == "padded" else logits[0].split(lengths)
        for trajectory, row in zip(trajectories, by_row, strict=True):
            with kernels_of(model):
                scores = score_logits(trajectory, mask(row) if mask else row, evidence.temperature, False)
            if scores.tolist() != list(trajectory.rollout_log_probs):
                raise TimError(
                    f"exact mode's self-test failed: the log-probs differ between {sides}, though all "
                    f"{len(evidence.trace.rows)} traced modules agree. The difference is in the log-softmax, or in a "
                    "step that was not traced, such as a CUDA graph replay. Try rollout.enforce_eager=true, or "
                    "switch exact mode off"
                )


def enable_graphs(scheduler: Scheduler, evidence: TracedRollout) -> bool:
    """Decode through CUDA graphs from now on, if the self-test's rollout comes out the same with them."""
    runner = scheduler.runner
    if not isinstance(runner, Runner) or runner.pipeline or runner.is_recurrent or scheduler.busy:
        return False
    runner.graphs = Graphs(runner.decode, scheduler.model.device)
    if _columns(_roll(scheduler)) != _columns(evidence.trajectories):
        runner.graphs.give_up("the self-test's log-probs differ with it")
    if runner.graphs.failure:
        runner.graphs = None
    return runner.graphs is not None


def _columns(trajectories: list[Trajectory]) -> list[object]:
    return [(trajectory.token_ids, trajectory.rollout_log_probs) for trajectory in trajectories]


def _sample(model: Model, stages: Sequence[str | torch.device]) -> TracedRollout:
    with tracing(model) as trace:
        return TracedRollout(_roll(Scheduler(model, max_step_tokens=_STEP_TOKENS, stages=stages)), trace)


def self_test_prompts(vocabulary: int, context_length: int | None) -> list[list[int]]:
    text = torch.randint(vocabulary, (max(_PROMPT_LENGTHS),), generator=torch.Generator().manual_seed(0)).tolist()
    text = text[: max(1, (context_length or len(text)) - NEW_TOKENS)]
    return [text[:length] for length in _PROMPT_LENGTHS]


def _roll(scheduler: Scheduler) -> list[Trajectory]:
    prompts = self_test_prompts(scheduler.model.get_input_embeddings().num_embeddings, scheduler.context_length)
    seeds = _PROMPT_LENGTHS
    requests = [Request(prompt, NEW_TOKENS, Sampling(), seed) for prompt, seed in zip(prompts, seeds, strict=True)]
    scheduler.run(requests)
    return [request.trajectory() for request in requests]
