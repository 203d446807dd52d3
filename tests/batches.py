"""Seeded batches, and a short way to call `correct`."""

import torch

from tests import reference
from tim_plugin import TimConfig, correct


def random_batch(seed, rows=6, tokens=12, noise=0.3):
    """Ragged rows with holes in the mask, as a multi-turn rollout has. The first token is always sampled."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    rollout = -2 - normal(rows, tokens).abs()
    old = (rollout + noise * normal(rows, tokens) * normal(rows, 1).abs()).clamp(max=-0.01)
    mask = (normal(rows, tokens) > -1) & (
        torch.arange(tokens) < torch.randint(tokens + 1, (rows, 1), generator=generator)
    )
    mask[0, 0] = True
    return {
        "mask": mask,
        "rollout_log_probs": rollout,
        "old_log_probs": old,
        "log_probs": (old + 0.2 * normal(rows, tokens)).clamp(max=-0.01),
        "advantages": normal(rows, 1) + 0.3 * normal(rows, tokens),
    }


def reference_rows(batch):
    names = ("mask", "rollout_log_probs", "old_log_probs", "log_probs", "advantages")
    return reference.rows_of(*(batch[name] for name in names))


def from_ratios(ratios):
    log_ratio = torch.tensor(ratios).log()
    rollout = torch.full_like(log_ratio, -3.0)
    return {"rollout_log_probs": rollout, "old_log_probs": rollout + log_ratio, "mask": torch.ones_like(rollout)}


def run(batch, corrections=None, **settings):
    return correct(TimConfig.model_validate({"corrections": corrections, **settings}), **batch)


def quietly(batch, corrections=None, **settings):
    return run(batch, corrections, guard="none", **settings)
