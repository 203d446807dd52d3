"""Sampling and rescoring on a Hugging Face causal language model, with no RL framework."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.types import Device

from tim_plugin.align.routing import RouteReplay, replay_routes
from tim_plugin.data.routes import pad_routes, validate_routes
from tim_plugin.data.sampling_sets import log_probs_over_sets
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.errors import TimError
from tim_plugin.exact.model import is_exact, kernels_of
from tim_plugin.hf.dropout import without_dropout
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.structure import stop_ids
from tim_plugin.hf.types import Model


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    *,
    routing_replay: bool = False,
    sampling_replay: bool = False,
    top_log_probs: int = 0,
) -> list[Trajectory]:
    """Sample one completion for each prompt, a list of ids, with continuous batching and a KV cache.

    `routing_replay` records each trajectory's routes, and `sampling_replay` its sampling sets. `top_log_probs` is
    how many of the likeliest tokens to record at each sampled position.
    """
    scheduler = Scheduler(
        model, routing_replay=routing_replay, sampling_replay=sampling_replay, top_log_probs=top_log_probs
    )
    requests = complete(scheduler, prompts, max_new_tokens, Sampling(temperature, top_p, top_k), seed)
    return [request.trajectory() for request in requests]


def complete(
    scheduler: Scheduler, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: Sampling, seed: int
) -> list[Request]:
    """Returns one finished request for each prompt."""
    if any(isinstance(prompt, str | int) for prompt in prompts):
        raise TimError("prompts must be a list of lists of token ids")
    model = scheduler.model
    stops = stop_ids(model.config, getattr(model, "generation_config", None))
    requests = [
        Request([int(token) for token in prompt], max_new_tokens, sampling, f"{seed}/{index}", stops)
        for index, prompt in enumerate(prompts)
    ]
    scheduler.run(requests)
    return requests


def score(
    model: Model,
    trajectories: Sequence[Trajectory],
    temperature: float = 1.0,
    *,
    routing_replay: bool | None = None,
    sampling_replay: bool | None = None,
) -> list[Tensor]:
    """Returns the trainer's view: one teacher-forced pass, as a float32 tensor lined up with each `rollout_log_probs`.

    Tokens that were not sampled get 0. Gradients flow unless the caller turns them off. Routes and sampling sets
    are replayed if the trajectories carry them; True insists on them, and False ignores them.
    """
    if not trajectories:
        return []
    if routing_replay is None:
        routing_replay = any(trajectory.routes is not None for trajectory in trajectories)
    if sampling_replay is None:
        sampling_replay = any(trajectory.sampling_sets is not None for trajectory in trajectories)
    logits = teacher_force(model, trajectories, replay_of(model, trajectories) if routing_replay else None)
    with kernels_of(model):
        return [
            score_logits(trajectory, row, temperature, sampling_replay)
            for trajectory, row in zip(trajectories, logits, strict=True)
        ]


def replay_of(model: Model, trajectories: Sequence[Trajectory]) -> RouteReplay:
    """Returns the replay of the trajectories' routes, padded as `teacher_force` pads their tokens."""
    layout = route_layout(model)
    width = max(map(len, trajectories))
    rows = [
        pad_routes(validate_routes(trajectory.routes, layout, trajectory.mask, f"trajectory {index}"), width)
        for index, trajectory in enumerate(trajectories)
    ]
    return replay_routes(model, torch.stack(rows))


def teacher_force(model: Model, trajectories: Sequence[Trajectory], replay: RouteReplay | None = None) -> Tensor:
    """Returns the logits of the trajectories, padded on the right."""
    with without_dropout(model), nullcontext() if is_exact(model) else fast_matmul(model), replay or nullcontext():
        return model(**padded_inputs(trajectories, model.device), use_cache=False).logits


def padded_inputs(trajectories: Sequence[Trajectory], device: Device) -> dict[str, Tensor]:
    rows = [torch.as_tensor(trajectory.token_ids, device=device) for trajectory in trajectories]
    return {"input_ids": pad_sequence(rows, True), "attention_mask": pad_sequence([*map(torch.ones_like, rows)], True)}


def score_logits(trajectory: Trajectory, logits: Tensor, temperature: float, sampling_replay: bool) -> Tensor:
    """Returns one trajectory's log-probs from its row of `teacher_force`."""
    ids = torch.as_tensor(trajectory.token_ids, device=logits.device)
    sampled = torch.as_tensor(trajectory.mask, device=logits.device).nonzero()[:, 0]
    if not sampling_replay:
        log_probs = Sampling(temperature).log_probs(logits[sampled - 1]).gather(-1, ids[sampled, None])[:, 0]
    elif trajectory.sampling_sets is None:
        raise TimError("a trajectory has no sampling sets to replay: generate it with sampling_replay=True")
    else:
        # Greedy decoding reports the plain log-probs.
        sets = trajectory.sampling_sets[sampled]
        log_probs = log_probs_over_sets(logits[sampled - 1], ids[sampled], sets, temperature or 1.0)
    return log_probs.new_zeros(len(ids)).index_put((sampled,), log_probs)
