"""Sampling and rescoring on a Hugging Face causal language model, with no RL framework."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tim_plugin.engine.precision import fast_matmul
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler, stop_ids
from tim_plugin.errors import TimError
from tim_plugin.trajectory import Trajectory


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
) -> list[Trajectory]:
    """Sample one completion for each prompt, a list of ids, in a batch with a KV cache."""
    if any(isinstance(prompt, str | int) for prompt in prompts):
        raise TimError("prompts must be a list of lists of token ids")
    sampling = Sampling(temperature, top_p, top_k)
    stops = stop_ids(model.config, getattr(model, "generation_config", None))
    requests = [
        Request([int(token) for token in prompt], max_new_tokens, sampling, f"{seed}/{index}", stops)
        for index, prompt in enumerate(prompts)
    ]
    scheduler = Scheduler(model)
    for request in requests:
        scheduler.add(request)
    with _without_dropout(model):
        while scheduler.busy:
            scheduler.step()
    return [
        Trajectory(
            token_ids=request.prompt_ids + request.token_ids,
            mask=[0] * len(request.prompt_ids) + [1] * len(request.token_ids),
            rollout_log_probs=[0.0] * len(request.prompt_ids) + request.log_probs,
        )
        for request in requests
    ]


def score(model: Any, trajectories: Sequence[Trajectory], temperature: float = 1.0) -> list[Tensor]:
    """The trainer's view: one teacher-forced pass, as a float32 tensor lined up with each `rollout_log_probs`.

    Tokens that were not sampled get 0. Gradients flow unless the caller turns them off.
    """
    if not trajectories:
        return []
    sampling = Sampling(temperature)
    rows = [torch.as_tensor(trajectory.token_ids, device=model.device) for trajectory in trajectories]
    pad = torch.nn.utils.rnn.pad_sequence
    with _without_dropout(model), fast_matmul(model):
        logits = model(
            input_ids=pad(rows, batch_first=True),
            attention_mask=pad([torch.ones_like(row) for row in rows], batch_first=True),
            use_cache=False,
        ).logits
    scores = []
    for trajectory, ids, row_logits in zip(trajectories, rows, logits, strict=True):
        sampled = torch.as_tensor(trajectory.mask, device=ids.device).nonzero()[:, 0]
        log_probs = sampling.log_probs(row_logits[sampled - 1]).gather(-1, ids[sampled, None])[:, 0]
        scores.append(log_probs.new_zeros(len(ids)).index_put((sampled,), log_probs))
    return scores


@contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
