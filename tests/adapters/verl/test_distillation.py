"""The corrections' weights in veRL's real distillation loss, against its formulas in float64."""

import functools
import types

import pytest
import torch
from omegaconf import OmegaConf
from verl.trainer.distillation import distillation_ppo_loss
from verl.workers.config import ActorConfig, DistillationLossConfig

from tests.adapters.verl.test_loss import micro_batch, reference_weights
from tests.batches import random_batch
from tim_adapters.verl.actor.loss import CorrectedLoss
from tim_adapters.verl.fields import WEIGHTS_FIELD
from tim_plugin.config import parse_config
from tim_plugin.step.apply import correct_batch

CORRECTIONS = {"tis": {"upper": 1.2}, "sequence_rejection": {"threshold": 0.05}}
# The settings, and the derivative of a token's loss by θ where θ is still the old policy, for gap = θ - teacher.
LOSSES = {
    "policy gradient": ({"loss_mode": "k1", "use_policy_gradient": True}, lambda gap: gap),
    "supervised": ({"loss_mode": "k3", "use_policy_gradient": False}, lambda gap: 1 - (-gap).exp()),
    "top-k alone": ({"loss_mode": "forward_kl_topk", "use_policy_gradient": False}, lambda gap: 2 * gap),
}


def per_position(values):
    return torch.nested.as_nested_tensor(list(torch.nn.functional.pad(values, (0, 1))), layout=torch.jagged)


@pytest.mark.parametrize("nested", [True, False], ids=["v1", "older"])
@pytest.mark.parametrize("name", LOSSES)
def test_each_token_s_gradient_is_weighted(name, nested):
    settings, derivative = LOSSES[name]
    batch, tim = random_batch(5, rows=8), parse_config({"corrections": CORRECTIONS})
    theta = batch["old_log_probs"].clone().requires_grad_()
    teacher = theta.detach() + torch.randn(theta.shape, generator=torch.Generator().manual_seed(0)) / 3
    weights = correct_batch(tim, batch["rollout_log_probs"], batch["old_log_probs"], batch["mask"]).weights
    output, data = micro_batch(batch | {WEIGHTS_FIELD: weights}, slice(None), nested, theta)
    data["teacher_logprobs"] = torch.nested.as_nested_tensor(
        [row[:, None] for row in per_position(teacher).unbind()], layout=torch.jagged
    )
    if name == "top-k alone":  # the backend then gives each token's loss, and no log-probs
        mass = per_position(torch.ones_like(teacher))
        output = {
            "distillation_losses": per_position((theta - teacher) ** 2),
            "student_mass": mass,
            "teacher_mass": mass,
        }

    distillation = types.SimpleNamespace(distillation_loss=DistillationLossConfig(use_task_rewards=False, **settings))
    actor = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True)
    stock = functools.partial(distillation_ppo_loss, config=actor, distillation_config=distillation)
    ours = CorrectedLoss(stock, tim, OmegaConf.create({"clip_ratio": 0.2, "policy_loss": {}}), distills=True)

    plain = derivative(theta.detach().double() - teacher.double()) * batch["mask"] / batch["mask"].sum()
    expected = reference_weights(batch, CORRECTIONS)
    assert (expected[batch["mask"]] == 0).any() and (expected > 1).any()
    for loss, factor in ((ours, expected), (stock, 1)):  # stock last, to show that nothing stays patched
        [gradient] = torch.autograd.grad(loss(model_output=output, data=data)[0], theta, retain_graph=True)
        torch.testing.assert_close(gradient, (plain * factor).float())
