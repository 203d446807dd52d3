"""Failures reported from real runs. Those that need a loss or a trainer are in tests/adapters/verl/test_loss.py."""

import math

import pytest
import torch

from tests import reference
from tests.batches import from_ratios, quietly, random_batch, run
from tim_plugin import TimError, TimWarning

EVERYTHING = {"tis": {}, "sequence_rejection": {"threshold": 0.1}, "m2po": {}, "opsm": {}}


@pytest.mark.parametrize("side", ["rollout_log_probs", "old_log_probs"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf, -9999.0])
def test_an_unusable_log_prob_is_dropped_counted_and_left_out(side, dtype, value):
    batch = {k: v.to(dtype) if v.is_floating_point() else v for k, v in random_batch(0).items()}
    without = batch | {"mask": batch["mask"].clone()}
    without["mask"][0, 0] = False
    expected = quietly(without, EVERYTHING)
    batch[side][0, 0] = value

    with pytest.warns(TimWarning, match="1 of .* NaN, infinite or floored"):
        result = run(batch, EVERYTHING)

    assert torch.equal(result.weights, expected.weights)
    assert result.old_log_probs.isfinite().all()
    assert all(map(math.isfinite, result.metrics.values()))
    for name in ("non_finite_ratio", "is_nan_ratio"):
        assert result.metrics[f"tim/{name}"] == pytest.approx(1 / batch["mask"].sum().item())
    for name in ("k1", "k3", "abs_diff_max", "ess", "differing_token_ratio", "is_clip_ratio", "ppo_k3"):
        assert result.metrics[f"tim/{name}"] == pytest.approx(expected.metrics[f"tim/{name}"])


def test_anything_outside_the_mask_is_ignored():
    batch = random_batch(0)
    dirty = {k: v if k == "mask" else v.masked_fill(~batch["mask"], math.nan) for k, v in batch.items()}
    dirty["old_log_probs"] = batch["old_log_probs"].masked_fill(~batch["mask"], 7.0)
    assert quietly(dirty, EVERYTHING).metrics == quietly(batch, EVERYTHING).metrics


def test_a_huge_finite_gap_is_clamped_and_counted():
    batch = from_ratios([[1.0, 1.0]])
    batch["rollout_log_probs"][0, 0] = -503.0
    result = run(batch, {"tis": {}})
    assert result.weights.tolist() == [[2.0, 1.0]]
    expected = {"is_nan_ratio": 0.5, "non_finite_ratio": 0, "k1": -10, "abs_diff_max": 500}
    assert {name: result.metrics[f"tim/{name}"] for name in expected} == expected


def test_bounds_are_on_the_ratio_and_not_its_reciprocal():
    result = quietly(from_ratios([[3.0, 1 / 3]]), {"tis": {"action": "mask", "lower": 0.5, "upper": 5}})
    assert result.weights[0].tolist() == pytest.approx([3.0, 0.0])


def test_bounds_are_inclusive():
    result = quietly(from_ratios([[0.5, 5.0, 0.4999, 5.001]]), {"tis": {"action": "mask", "lower": 0.5, "upper": 5}})
    assert result.keep.tolist() == [[True, True, False, False]]


def test_all_weights_zero():
    with pytest.warns(TimWarning, match="Every token was dropped.*tim.corrections.tis"):
        result = run(from_ratios([[0.37] * 4] * 2), {"tis": {"action": "mask", "lower": 0.5, "upper": 2}})
    assert not result.weights.any()
    assert result.metrics["tim/ess"] == 0


def test_a_high_rejection_rate_is_warned_of_with_the_metrics_from_before_it():
    with pytest.warns(TimWarning, match="65% of sequences were rejected"):
        result = run(from_ratios([[2.0]] * 13 + [[1.0]] * 7), {"sequence_rejection": {"threshold": 0.01}})
    assert result.metrics["tim/k3"] == pytest.approx(0.65 * (1 - math.log(2)))


def test_a_padding_row_changes_no_metric():
    batch = random_batch(3, rows=3)
    padded = {name: torch.cat([values, torch.zeros_like(values[:1])]) for name, values in batch.items()}
    assert quietly(padded, EVERYTHING).metrics == quietly(batch, EVERYTHING).metrics


def test_k3_of_a_tiny_mismatch_does_not_cancel():
    rollout = torch.full((4, 64), -2e-4)
    result = run({"rollout_log_probs": rollout, "old_log_probs": rollout + 1e-4, "mask": torch.ones(4, 64)})
    assert result.metrics["tim/k3"] == pytest.approx(5.0e-9, rel=2e-3)


def test_k3_of_bf16_inputs_is_that_of_float64():
    batch = random_batch(0, rows=8, tokens=512, noise=0.01)
    rollout, old = batch["rollout_log_probs"].bfloat16(), batch["old_log_probs"].bfloat16()
    expected = reference.mismatch_metrics(reference.rows_of(batch["mask"], rollout, old))["tim/k3"]
    result = run({"rollout_log_probs": rollout, "old_log_probs": old, "mask": batch["mask"]})
    assert result.metrics["tim/k3"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.filterwarnings("error")
def test_sequence_weights_that_collapse_are_warned_of(rows):
    def batch(tokens):
        return from_ratios((0.03 * torch.randn(rows, tokens, generator=torch.manual_seed(0))).exp().tolist())

    with pytest.warns(TimWarning, match="collapsed.*level=token"):
        run(batch(32_768), {"tis": {"level": "sequence"}})
    run(batch(256), {"tis": {"level": "sequence"}})
    run(batch(32_768), {"tis": {"level": "token"}})


def test_opsm_judges_a_row_by_its_mean_advantage():
    batch = from_ratios([[0.5] * 3] * 2)
    advantages = torch.tensor([[-2.0, 1.0, -1.0], [2.0, -1.0, 1.0]])
    result = quietly(batch | {"log_probs": batch["old_log_probs"], "advantages": advantages}, {"opsm": {}})
    assert result.keep.tolist() == [[False] * 3, [True] * 3]


def test_rejection_acts_under_bypass():
    batch = from_ratios([[1.0, 1.0], [2.0, 2.0]])
    batch |= {"log_probs": batch.pop("old_log_probs"), "advantages": torch.ones(2, 1)}
    result = quietly(batch, {"sequence_rejection": {"ratio": "ppo", "threshold": 0.01}}, bypass=True)
    assert result.keep.tolist() == [[True, True], [False, False]]
    assert torch.equal(result.old_log_probs, batch["rollout_log_probs"])
    assert result.metrics["tim/abs_diff_max"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("side", ["rollout_log_probs", "old_log_probs"])
@pytest.mark.parametrize("rows", [1, 4])
def test_filler_and_positive_log_probs_are_refused_by_name(side, rows):
    batch = from_ratios([[1.0] * 3] * rows)
    with pytest.raises(TimError, match=f"^{side} is 0 at every sampled token"):
        run(batch | {side: torch.zeros(rows, 3)})
    batch[side][0, 1] = 0.002
    with pytest.raises(TimError, match=f"^{side} holds 0.002"):
        run(batch)


@pytest.mark.parametrize("rows", [1, 4])
def test_one_confident_row_of_zeros_is_accepted(rows):
    batch = from_ratios([[1.0] * 3] * rows)
    batch["rollout_log_probs"][0] = batch["old_log_probs"][0] = 0
    assert run(batch, {"tis": {}}).keep.all()


def test_table_1_of_arxiv_2605_14220():
    rollout = torch.tensor([[-0.279, -0.063, -0.314, -0.694, 0, -0.030, 0, 0]])
    trainer = torch.tensor([[-0.278, -0.063, -0.314, -0.827, 0, -0.038, 0, 0]])
    result = run({"rollout_log_probs": rollout, "old_log_probs": trainer, "mask": torch.ones(1, 8)})
    assert result.metrics["tim/abs_diff_max"] == pytest.approx(0.133, abs=1e-6)
    assert result.metrics["tim/k1"] == pytest.approx(0.0175, abs=1e-6)
    assert result.metrics["tim/differing_token_ratio"] == 3 / 8
