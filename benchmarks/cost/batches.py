"""Made-up rollouts at a workload's sizes."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.cost.workload import Workload
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.routes import RouteLayout


def response_lengths(workload: Workload) -> list[int]:
    """Log-normal, as reasoning is: most are a few thousand tokens, and one in a hundred hits the limit."""
    draws, scale = np.random.default_rng(0).lognormal(size=workload.rows), 1.0
    for _ in range(20):
        scale *= workload.sampled / (draws * scale).clip(1, workload.longest).sum()
    return (draws * scale).clip(1, workload.longest).round().astype(int).tolist()


def routes(layout: RouteLayout, tokens: int) -> Tensor:
    first = torch.randint(layout.experts, (tokens, len(layout.moe_layers), 1), dtype=torch.int16)
    return ((first + torch.arange(layout.top_k, dtype=torch.int16)) % layout.experts).to(layout.dtype)


def rollouts(workload: Workload, noise: float = 0.03) -> Rollouts:
    """In veRL's dtypes, with a gap of about `noise`."""
    torch.manual_seed(0)
    lengths, prompt = response_lengths(workload), workload.prompt
    rollout = torch.empty(sum(lengths)).exponential_().neg_()
    old = (torch.randn_like(rollout).mul_(noise).mul_(rollout.abs().clamp_(max=1))).add_(rollout).clamp_(max=0)
    ids = torch.randint(workload.shape.vocabulary, (sum(lengths) + prompt * len(lengths),))
    return Rollouts(
        ids=[f"row{row}" for row in range(len(lengths))],
        token_ids=ids.split([prompt + length for length in lengths]),
        prompt_lengths=[prompt] * len(lengths),
        mask=torch.ones(sum(lengths), dtype=torch.long).split(lengths),
        rollout_log_probs=rollout.split(lengths),
        old_log_probs=old.split(lengths),
        advantages=torch.ones(sum(lengths)).split(lengths),
        audits=[Audit(None, [(prompt, prompt + length, 0)]) for length in lengths],
        trainer_version=0,
    )
