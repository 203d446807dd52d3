"""Our wrapper around veRL's real `ppo_loss`, on batches laid out as each of its trainers lays them out."""

import functools
import math
from unittest.mock import Mock

import pytest
import torch
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils import tensordict_utils as tu
from verl.workers.config import ActorConfig, PolicyLossConfig
from verl.workers.utils.losses import ppo_loss

from tests import reference
from tests.batches import from_ratios, random_batch, reference_rows
from tim_adapters.verl.actor.loss import CorrectedLoss
from tim_adapters.verl.fields import CENTERED_LOSS, CENTRE_FIELDS, ROW_FIELD, WEIGHTS_FIELD
from tim_plugin import register_loss
from tim_plugin.config import parse_config
from tim_plugin.step import metrics
from tim_plugin.step.apply import correct_batch

AGGREGATIONS = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
STOCK_LOSSES = sorted(set(POLICY_LOSS_REGISTRY) - {"bypass_mode"})
PER_MICRO_BATCH = {"clip_cov", "kl_cov", "geo_mean"}
CORRECTIONS = {"tis": {"upper": 1.2}, "sequence_rejection": {"threshold": 0.05}, "opsm": {"delta": 0.02}}
LAYOUTS = pytest.mark.parametrize("nested", [True, False], ids=["v1", "older"])


def micro_batch(batch, rows, nested, theta):
    """Each row has a one-token prompt. The model's output at a position is for the token after it."""
    fields = {name: values[rows] for name, values in batch.items() if name not in ("mask", "log_probs")}
    mask = fields["response_mask"] = batch["mask"][rows].long()
    fields |= {"prompts": torch.ones_like(mask[:, :1]), "responses": torch.ones_like(mask)}
    if nested:
        fields = {name: torch.nested.as_nested_tensor(list(v), layout=torch.jagged) for name, v in fields.items()}
    else:
        fields["attention_mask"] = torch.ones(len(mask), mask.shape[1] + 1, dtype=torch.long)
    data = TensorDict(fields | {ROW_FIELD: torch.arange(len(theta))[rows]}, batch_size=len(mask))
    tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=batch["mask"].sum().item(), global_batch_size=len(theta))
    output = torch.nn.functional.pad(theta[rows], (0, 1))
    return {"log_probs": torch.nested.as_nested_tensor(list(output), layout=torch.jagged)}, data


def train(batch, block, mode="vanilla", aggregation="token-mean", nested=True, size=None, **actor):
    """The loss, its gradient on θ, and our report. With `block` None, veRL's loss alone."""
    policy = PolicyLossConfig(loss_mode=mode, dro_beta=0.1)
    config = ActorConfig(
        strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, loss_agg_mode=aggregation, policy_loss=policy, **actor
    )
    loss_fn = functools.partial(ppo_loss, config=config)
    if block is not None:
        tim = parse_config(block)
        if tim.corrections or tim.rewrites_loss:  # as the driver does
            old = None if tim.bypass else batch["old_log_probs"]
            result = correct_batch(tim, batch["rollout_log_probs"], old, batch["mask"])
            scale = result.loss_scale("sequences" if aggregation.startswith("seq") else "tokens")
            batch = batch | {WEIGHTS_FIELD: result.weights * scale}
        loss_fn = CorrectedLoss(loss_fn, tim, OmegaConf.create({"clip_ratio": 0.2, "policy_loss": {"loss_mode": mode}}))
    theta = batch["log_probs"].clone().requires_grad_()
    size, total = size or len(theta), 0
    torch.manual_seed(0)  # clip_cov draws tokens
    for start in range(0, len(theta), size):
        output, data = micro_batch(batch, slice(start, start + size), nested, theta)
        total = total + loss_fn(model_output=output, data=data, dp_group=None)[0]
    total.backward()
    return total.item(), theta.grad, None if block is None else loss_fn.drain()


def reference_weights(batch, corrections):
    weights = reference.weights(reference_rows(batch), corrections)
    return torch.zeros(batch["mask"].shape).masked_scatter(batch["mask"], torch.tensor([w for r in weights for w in r]))


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("mode", STOCK_LOSSES)
def test_every_stock_loss_and_aggregation_takes_our_weights(mode, aggregation):
    batch = random_batch(5, rows=8)
    weights = reference_weights(batch, CORRECTIONS)
    _, expected, _ = train(batch | {"rollout_is_weights": weights}, None, mode, aggregation)
    _, gradient, _ = train(batch, {"corrections": CORRECTIONS}, mode, aggregation)
    torch.testing.assert_close(gradient, expected)
    assert not torch.allclose(gradient, train(batch, None, mode, aggregation)[1])


@LAYOUTS
@pytest.mark.parametrize("mode", sorted(set(STOCK_LOSSES) - PER_MICRO_BATCH))
def test_the_micro_batch_size_changes_neither_gradient_nor_metrics(mode, nested):
    batch, block = random_batch(5, rows=8), {"corrections": CORRECTIONS | {"m2po": {}}, "denominator": "kept"}
    (_, whole, report), (_, split, split_report) = (train(batch, block, mode, nested=nested, size=n) for n in (8, 3))
    torch.testing.assert_close(split, whole)
    assert metrics.report(split_report.sums) == pytest.approx(metrics.report(report.sums))


def assert_same_bits(ours, stock):
    torch.testing.assert_close(ours[:2], stock[:2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", STOCK_LOSSES)
def test_monitoring_changes_no_bit_of_the_gradient(mode, dtype):
    batch = random_batch(5)
    batch |= {name: batch[name].to(dtype) for name in ("old_log_probs", "log_probs")}
    assert_same_bits(train(batch, {}, mode), train(batch, None, mode))


@LAYOUTS
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -9999.0])
@pytest.mark.parametrize(
    "field", ["rollout_log_probs", "old_log_probs", "log_probs", "advantages", "rollout_is_weights"]
)
@pytest.mark.parametrize("is_sampled", [True, False])
def test_monitoring_hands_bad_values_on_as_they_are(field, value, is_sampled, nested):
    batch = random_batch(5) | {"rollout_is_weights": torch.full((6, 12), 0.5)}
    batch[field] = batch[field].clone()
    batch[field][tuple((batch["mask"] == is_sampled).nonzero()[0])] = value
    assert_same_bits(train(batch, {}, nested=nested), train(batch, None, nested=nested))


def test_a_failure_in_measuring_leaves_the_loss_alone_and_is_counted(monkeypatch, capsys):
    batch = random_batch(5)
    monkeypatch.setattr(metrics, "tally_policy", Mock(side_effect=torch.OutOfMemoryError("no room")))
    ours = train(batch, {}, size=2)
    assert_same_bits(ours, train(batch, None, size=2))
    assert ours[2].errors == 3
    assert "a micro-batch is not measured: OutOfMemoryError: no room" in capsys.readouterr().err


def test_an_advantage_that_is_not_finite_reaches_verl_which_skips_the_update():
    batch = random_batch(5)
    batch["advantages"] = batch["advantages"].masked_fill(batch["mask"], math.nan)
    _, gradient, report = train(batch, {"corrections": {"tis": {}}})
    assert not gradient.isfinite().all()
    assert report.sums["non_finite_advantages"] == batch["mask"].sum()


@pytest.mark.parametrize("mode", STOCK_LOSSES)
@pytest.mark.parametrize("field", ["rollout_log_probs", "old_log_probs", "log_probs"])
def test_nan_at_a_masked_position_or_in_a_rejected_row_leaves_the_gradient_finite(mode, field):
    batch = from_ratios([[1.0, 1.1, 1.0], [9.0, 9.0, 9.0]])
    batch |= {"log_probs": batch["old_log_probs"] + 0.05, "advantages": torch.ones(2, 3)}
    batch["mask"] = torch.tensor([[True, True, False], [True, True, True]])
    block = {"corrections": {"tis": {}, "sequence_rejection": {"threshold": 0.1}}}
    batch[field][0, 2] = batch[field][1, 0] = math.nan
    loss, gradient, _ = train(batch, block, mode)
    assert math.isfinite(loss) and gradient.isfinite().all()
    assert gradient[0, :2].all() and gradient[1].abs().max() < 1e-8


def equal_rows(*ratios):
    batch = from_ratios([[1.0] * 3] * len(ratios))
    batch["rollout_log_probs"] = batch["old_log_probs"] - torch.tensor(ratios).log()[:, None]
    return batch | {"log_probs": batch["old_log_probs"], "advantages": torch.ones(len(ratios), 3)}


@LAYOUTS
@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"])
@pytest.mark.parametrize(("denominator", "factor"), [("all", 0.75), ("kept", 1.0)])
def test_one_rejected_row_of_four(nested, aggregation, denominator, factor):
    batch = equal_rows(1.0, 1.0, 1.0, 3.0)
    block = {"corrections": {"sequence_rejection": {"threshold": 0.1}}, "denominator": denominator}
    stock = train(batch, None, aggregation=aggregation, nested=nested)[0]
    assert train(batch, block, aggregation=aggregation, nested=nested)[0] == pytest.approx(factor * stock)


@pytest.mark.parametrize(
    "corrections", [{"tis": {"action": "mask", "lower": 0.5}}, {"sequence_rejection": {"threshold": 0.1}}]
)
def test_with_everything_dropped_the_loss_and_gradient_are_zero(corrections):
    loss, gradient, _ = train(equal_rows(0.37, 0.37), {"corrections": corrections, "denominator": "kept"})
    assert loss == 0 and not gradient.any()


def test_a_drop_leaves_the_reference_kl_alone():
    batch = equal_rows(3.0, 3.0)
    batch["ref_log_prob"] = batch["log_probs"] - 0.5
    block = {"corrections": {"sequence_rejection": {"threshold": 0.1}}}
    only_kl = train(batch | {"advantages": torch.zeros(2, 3)}, None, use_kl_loss=True)[1]
    assert only_kl.all()
    torch.testing.assert_close(train(batch, block, use_kl_loss=True)[1], only_kl)


def test_verls_own_weights_multiply_with_ours():
    batch, theirs = random_batch(5), torch.full((6, 12), 0.5)
    block = {"corrections": {"opsm": {"delta": 0.0}}}
    torch.testing.assert_close(train(batch | {"rollout_is_weights": theirs}, block)[1], train(batch, block)[1] / 2)


@LAYOUTS
def test_bypass_anchors_on_the_rollout_and_hands_back_the_first_mini_batch(nested):
    batch = random_batch(5)
    _, gradient, report = train(batch, {"bypass": True}, nested=nested, size=2)
    torch.testing.assert_close(gradient, train(batch | {"old_log_probs": batch["rollout_log_probs"]}, None)[1])
    assert torch.equal(torch.stack([report.first_log_probs[row] for row in range(6)]), batch["log_probs"])


def test_the_clipped_share_is_logged_for_each_sign():
    batch = from_ratios([[1.0] * 4] * 2) | {"advantages": torch.tensor([[1.0] * 4, [-1.0] * 4])}
    batch["log_probs"] = batch["old_log_probs"] + torch.tensor([1.3, 0.7, 0.7, 1.0]).log()
    logged = metrics.report(train(batch, {})[2].sums)
    assert [logged[f"tim/experimental/clipped_ratio_{sign}"] for sign in ("positive", "negative")] == [0.25, 0.5]


@pytest.mark.usefixtures("clean_registries")
def test_a_registered_loss_sees_the_rollout_and_gets_weights_and_aggregation(monkeypatch):
    monkeypatch.setitem(POLICY_LOSS_REGISTRY, "mine", None)  # removed again afterwards

    @register_loss("mine")
    def mine(batch, scale: float = 1.0):
        return scale * batch.rollout_log_probs * batch.log_probs

    batch = random_batch(5)
    _, gradient, _ = train(batch, {"corrections": CORRECTIONS, "losses": {"mine": {"scale": 3}}}, "mine")
    expected = 3 * batch["rollout_log_probs"] * reference_weights(batch, CORRECTIONS) / batch["mask"].sum()
    torch.testing.assert_close(gradient, expected)


@LAYOUTS
@pytest.mark.parametrize("bypass", [False, True])
def test_score_centering_takes_the_place_of_the_loss_and_applies_tis_once(nested, bypass, monkeypatch):
    """A token that TIS masks keeps its share of the centre, and one that another correction drops does not."""
    batch, plain = random_batch(5, rows=8), micro_batch
    rule, others = {"action": "mask", "lower": 0.8, "upper": 1.3}, {"opsm": {"delta": 0.02}}

    def with_centre(*arguments):
        output, data = plain(*arguments)
        return output | dict.fromkeys(CENTRE_FIELDS, output["log_probs"] / 4), data

    monkeypatch.setitem(globals(), "micro_batch", with_centre)
    block = {"score_centering": True, "bypass": bypass, "corrections": {"tis": rule, **others}}
    _, gradient, report = train(batch, block, CENTERED_LOSS, nested=nested, size=3)
    f = reference_weights(batch | {"old_log_probs": batch["log_probs"]}, {"tis": rule})
    kept = reference_weights(batch, others)
    torch.testing.assert_close(gradient, -kept * batch["advantages"] * (f - 1 / 4) / batch["mask"].sum())
    dropped = (f * kept == 0)[batch["mask"]].float().mean().item()
    assert 0 < dropped == pytest.approx(metrics.report(report.sums)["tim/dropped_token_ratio"])


@pytest.mark.parametrize(
    ("coefficient", "wrap", "is_reached"),
    [(0.0, functools.partial, False), (0.01, functools.partial, True), (0.0, lambda f: lambda **x: f(**x), True)],
    ids=["only logged", "a bonus", "another loss"],
)
def test_no_gradient_reaches_an_entropy_that_is_only_logged(coefficient, wrap, is_reached):
    batch = random_batch(0)
    batch[WEIGHTS_FIELD] = batch["mask"].float()
    theta = batch["log_probs"].clone().requires_grad_()
    output, data = micro_batch(batch, slice(None), True, theta)
    entropy = torch.full_like(output["log_probs"].values(), 2.0, requires_grad=True)
    output["entropy"] = torch.nested.nested_tensor_from_jagged(entropy, output["log_probs"].offsets())
    config = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=coefficient)
    actor = OmegaConf.create({"clip_ratio": 0.2, "policy_loss": {}})
    loss_fn = CorrectedLoss(
        wrap(functools.partial(ppo_loss, config=config)), parse_config({"fp32_lm_head": True}), actor
    )
    loss, logged = loss_fn(model_output=output, data=data, dp_group=None)
    loss.backward()
    assert (entropy.grad is not None) is is_reached and theta.grad.any()
    assert logged["actor/entropy_loss"].aggregate() == pytest.approx(2.0)
