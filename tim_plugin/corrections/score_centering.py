"""Score centering: subtracts the mean that the score function has under the rollout's distribution.

With p the policy, q the rollout, f the weight rule, y the sampled token and sums over the engine's top k:

    rho  = max(1 - Σ q_v, ε) / max(1 - Σ p_v, ε)
    c_v  = q_v f(p_v / q_v) - rho f(1 / rho) p_v
    loss = -A [f(p_y / q_y) log p_y - Σ c_v log p_v]        f, rho and c_v are detached

It takes the place of the policy loss, and so is not in the registry of weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tim_plugin.corrections.registry import Options
from tim_plugin.corrections.tis import bound
from tim_plugin.data.batch import FLOOR, Batch, as_float, clamp

_EPSILON = 1e-6


class Centre(NamedTuple):
    """Holds, for each token: Σ c_v log p_v, and for the metrics the L1 norm of its gradient on the logits, and Σ
    q_v.
    """

    term: Tensor
    norm: Tensor
    top_mass: Tensor


def centre(trainer: Tensor, rollout: Tensor, tis: Options | None) -> Centre:
    """Computes it from both sides' log-probs of the engine's top tokens, [..., k].

    The rollout's is -inf in an unused slot.
    """
    trainer = as_float(trainer)
    used = (rollout > FLOOR) & (trainer > FLOOR) & (trainer < torch.inf)
    log_p = trainer.where(used, 0.0)
    log_q = as_float(rollout).where(used, 0.0)
    with torch.no_grad():
        p = log_p.exp() * used
        q = log_q.exp() * used
        top_mass = q.sum(-1, keepdim=True)
        tail = 1 - p.sum(-1, keepdim=True)
        rho = (1 - top_mass).clamp(min=_EPSILON) / tail.clamp(min=_EPSILON)
        c = q * _rule(log_p - log_q, tis) - rho * _rule(-rho.log(), tis) * p
        # Not Σ |c_v|: with no tail, rho is a ratio of rounding errors, and its share of c has no gradient.
        total = c.sum(-1, keepdim=True)
        norm = (c - total * p).abs().sum(-1, keepdim=True) + (total * tail).abs()
    return Centre((c * log_p).sum(-1), norm[..., 0], top_mass[..., 0])


def centered_losses(batch: Batch, found: Centre, tis: Options | None) -> Tensor:
    """Returns the loss of each token. `tis` holds the options that make f; with None, f is 1."""
    batch.log_mean("score_centering/norm", found.norm)
    batch.log_mean("score_centering/top_mass", found.top_mass)
    weights = _rule(batch.log_probs.detach() - batch.rollout_log_probs, tis)
    return -batch.advantages * (weights * batch.log_probs - found.term)


def _rule(log_ratio: Tensor, tis: Options | None) -> Tensor:
    if tis is None:
        return torch.ones_like(log_ratio)
    return bound(clamp(log_ratio).exp(), tis["action"], tis["lower"], tis["upper"])[0]
