"""What the comparison with the reference on random batches does not reach."""

import math

import pytest
import torch
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.workers.config import ActorConfig

from tests import reference
from tests.batches import from_ratios, quietly, random_batch, reference_rows
from tim_plugin import TimError
from tim_plugin.config import parse_config
from tim_plugin.config.recipes import load_recipes

UNBOUNDED, CURRENT = {"tis": {"upper": None}}, {"policy": "current"}
PUBLISHED = {
    "kpop": UNBOUNDED | {"divergence_gate": {"measure": "max_kl", "threshold": 0.1}},
    "ipo": UNBOUNDED | {"divergence_gate": CURRENT | {"threshold": 0.1}},
    "dppo-tv": UNBOUNDED | {"divergence_gate": CURRENT | {"direction": "away", "threshold": 0.15}},
    "dppo-kl": UNBOUNDED | {"divergence_gate": CURRENT | {"direction": "away", "measure": "kl", "threshold": 0.05}},
    "flash-reinforce": UNBOUNDED
    | {"divergence_gate": CURRENT | {"level": "sequence", "measure": "kl", "threshold": 3e-3}},
    "geo-mask": {"ratio_gate": {"level": "geometric", "lower": 0.999, "upper": 1.001}},
    "tis-veto": {"tis": {}, "ratio_gate": {"level": "veto", "lower": 1e-4}},
}
# The overrides that the docs give, for the recipes that have `auto` in their place.
THRESHOLDS = {
    "flash-reinforce": {"divergence_gate": {"threshold": 3e-3}},
    "geo-mask": {"ratio_gate": {"lower": 0.999, "upper": 1.001}},
}


def from_probabilities(rollout, old):
    sides = {"rollout_log_probs": torch.tensor([rollout]).log(), "old_log_probs": torch.tensor([old]).log()}
    return sides | {"mask": torch.ones(1, len(old))}


@pytest.mark.parametrize("measure", ["tv", "kl", "max_kl"])
def test_a_rare_token_passes_where_a_ratio_gate_drops_it_and_a_likely_one_the_reverse(measure):
    batch = from_probabilities([1e-5, 0.99, 1.0, 1e-30], [1e-4, 0.6, 1.0, 1e-9])
    assert quietly(batch, {"divergence_gate": {"measure": measure, "threshold": 0.1}}).keep.tolist() == [[1, 0, 1, 1]]
    assert quietly(batch, {"ratio_gate": {"lower": 0.5, "upper": 5}}).keep.tolist() == [[0, 1, 1, 0]]


@pytest.mark.parametrize("measure", ["tv", "kl", "max_kl"])
def test_the_logged_divergence_is_right_next_to_certainty(measure):
    batch = from_probabilities([1.0, 0.99999, 0.3], [0.999, 1.0, 0.3])
    [row] = reference.rows_of(batch["mask"], batch["rollout_log_probs"], batch["old_log_probs"])
    expected = [reference.binary_divergence(math.exp(t.old), math.exp(t.rollout), measure) for t in row]
    result = quietly(batch, {"divergence_gate": {"measure": measure, "threshold": 0}})
    assert result.metrics["tim/divergence_gate/divergence"] == pytest.approx(sum(expected) / 3, rel=1e-4)
    assert result.keep.tolist() == [[0, 0, 1]]


def test_bounds_are_inclusive_and_the_metrics_say_which_was_crossed():
    result = quietly(from_ratios([[0.5, 5.0, 0.49, 5.1, 7.0]]), {"ratio_gate": {"lower": 0.5, "upper": 5}})
    assert result.weights.tolist() == [[1, 1, 0, 0, 0]]
    assert [result.metrics[f"tim/ratio_gate/{side}_ratio"] for side in ("below", "above")] == pytest.approx([0.2, 0.4])


@pytest.mark.parametrize("name", ["dppo-tv", "dppo-kl"])
def test_the_dppo_recipes_give_the_gradient_of_verl_s_own_loss(name):
    """That loss is anchored on the rollout. At θ = old, PPO's own ratio is 1."""
    batch = random_batch(3, rows=16, noise=1.0)
    batch["log_probs"] = theta = batch["old_log_probs"].clone().requires_grad_()
    config, advantages, mask = load_recipes(name), batch["advantages"], batch["mask"]
    threshold = config.corrections["divergence_gate"]["threshold"]
    clips = dict.fromkeys(("clip_ratio", "clip_ratio_low", "clip_ratio_high"), threshold) | {"clip_ratio_c": 1e9}
    actor = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, **clips)
    theirs, _ = get_policy_loss_fn(name.replace("-", "_"))(
        batch["rollout_log_probs"], theta, advantages, mask, config=actor
    )
    result = quietly(batch, config.corrections)
    assert 0 < result.metrics["tim/dropped_token_ratio"] < 0.5
    torch.testing.assert_close(torch.autograd.grad(theirs, theta)[0], -result.weights * advantages / mask.sum())


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_recipe_drops_what_its_published_setting_does(name):
    batch = random_batch(0, rows=32, noise=1.0)
    corrections = load_recipes([name, {"corrections": THRESHOLDS.get(name, {})}]).corrections
    batch["old_log_probs"][0, 0] = -15.0
    expected = [weight for row in reference.weights(reference_rows(batch), PUBLISHED[name]) for weight in row]
    assert 0 in expected
    assert quietly(batch, corrections).weights[batch["mask"]].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"corrections": {"divergence_gate": {}}}, "threshold has no default"),
        (
            {"corrections": {"divergence_gate": {"threshold": 1, "level": "sequence", "direction": "away"}}},
            "level=token",
        ),
        ({"bypass": True, "corrections": {"divergence_gate": {"threshold": 1, "direction": "away"}}}, "no mismatch"),
        ({"corrections": {"ratio_gate": {"lower": 0}}}, "would keep everything"),
        ({"corrections": {"ratio_gate": {"lower": 2, "upper": 1}}}, "is above upper"),
        ({"corrections": {"ratio_gate": {"level": "geometric", "lower": "auto", "upper": 2}}}, "both bounds"),
        ({"corrections": {"divergence_gate": {"threshold": "auto"}}}, "needs level=sequence"),
    ],
)
def test_a_gate_that_cannot_act_is_refused(block, words):
    with pytest.raises(TimError, match=words):
        parse_config(block)
