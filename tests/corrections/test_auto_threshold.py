"""`threshold: auto`, and what each shipped recipe does to a healthy batch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from tests.batches import quietly, reference_rows
from tests.corrections.test_against_reference import SEEDS, check, options
from tests.step.test_chunks import SIZES, as_rollouts, in_chunks_of
from tim_plugin import correct
from tim_plugin.config import parse_config
from tim_plugin.config.recipes import built_in_recipes, load_recipes
from tim_plugin.data.run_info import RunInfo
from tim_plugin.run import Run
from tim_plugin.step.policy import PolicyStage

AUTO = ["auto"]


def rules(ratio, policy):
    rejection = options(ratio=ratio, estimator=["k1", "k2", "k3"], reduce=["mean", "sum", "max"], threshold=AUTO)
    gate = options(policy=policy, measure=["tv", "kl", "max_kl"], level=["sequence"], threshold=AUTO)
    return st.fixed_dictionaries({"sequence_rejection": rejection}) | st.fixed_dictionaries({"divergence_gate": gate})


GEOMETRIC = {"ratio_gate": {"level": "geometric", "lower": "auto", "upper": "auto"}}
BEFORE_UPDATE = rules(["corr"], ["old"]) | st.just(GEOMETRIC)
IN_FORWARD_PASS = rules(["ppo"], ["current"])
# `auto` needs a veRL launch, and score centering the logits.
RECIPES = [name for name in built_in_recipes() if name != "auto" and not name.startswith("score-centering")]
REJECTING = [name for name in RECIPES if "srs" in name] + ["geo-mask", "flash-reinforce"]


def sampled_batch(seed, lengths, k3, broken=()):
    """Tokens drawn from the engine's distribution, with noise on the trainer's logits, and then on θ's.

    As in a real model, most tokens are all but certain, a few carry the mismatch, and rows differ in their level.
    A broken row's tokens are much less likely to the trainer, and again to θ.
    """
    generator = torch.Generator().manual_seed(seed)
    shape = len(lengths), max(lengths)

    def normal(*size):
        return torch.randn(*size, generator=generator)

    logits = normal(*shape, 4) * (1.5 + 0.8 * normal(*shape, 1)).exp()
    tokens = (logits - torch.empty_like(logits).exponential_(generator=generator).log()).argmax(-1, keepdim=True)
    probs = logits.softmax(-1)
    scales = (0.2 * normal(len(lengths), 1, 1) + 0.5 * normal(*shape, 1)).exp()
    # To second order, the KL of noise on the logits is half its variance under the distribution.
    scales *= (k3 / (scales.square() * (1 - probs.square().sum(-1, keepdim=True)) / 2).mean()).sqrt()
    old = logits + scales * normal(*logits.shape)
    theta = old + scales * normal(*logits.shape)
    sides = {"rollout_log_probs": logits, "old_log_probs": old, "log_probs": theta}
    batch = {name: values.log_softmax(-1).gather(-1, tokens)[..., 0] for name, values in sides.items()}
    for row in broken:
        for name, times in (("old_log_probs", 1), ("log_probs", 2)):
            batch[name][row] -= times * (0.5 + torch.rand(shape[1], generator=generator))
    mask = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    return batch | {"mask": mask, "advantages": normal(len(lengths), 1).expand(shape)}


def ragged(seed, rows=12, k3=0.003):
    """With empty rows, and at times more broken ones than the budget allows."""
    generator = torch.Generator().manual_seed(seed)
    lengths = [40, *torch.randint(41, (rows - 1,), generator=generator).tolist()]
    return sampled_batch(seed, lengths, k3, broken=range(0, rows, 3 + seed % 9))


def rejected(weights, batch):
    pairs = zip(weights, batch["mask"], strict=True)
    return [row for row, (values, mask) in enumerate(pairs) if mask.any() and not any(values)]


def start(corrections):
    return Run(parse_config({"corrections": corrections, "guard": "none"}), RunInfo(1.0), "tokens", ".", writes=False)


def update(run, stages, batch, micro_batch):
    """One step as a framework drives it, with the rows dealt out to a stage for each rank."""
    early = run.before_update(as_rollouts(batch), 1)
    weights = torch.stack([torch.nn.functional.pad(row, (0, batch["mask"].shape[1] - len(row))) for row in early])
    for stage, rows in zip(stages, torch.arange(len(early)).chunk(len(stages)), strict=True):
        stage.baselines = run.baselines
        for part in rows.split(micro_batch):
            weights[part] = stage(weights[part], **{name: values[part] for name, values in batch.items()})[1]
    run.after_update([stage.drain() for stage in stages], {})
    return weights, run.end_step()


@given(corrections=BEFORE_UPDATE | IN_FORWARD_PASS, seed=SEEDS, size=SIZES)
def test_one_batch_equals_the_reference_in_any_chunks(corrections, seed, size):
    patch = in_chunks_of(size)
    try:
        check(ragged(seed), corrections)
    finally:
        patch.undo()


@given(corrections=BEFORE_UPDATE, seed=SEEDS, size=SIZES)
def test_a_run_equals_the_reference_over_its_earlier_batches(corrections, seed, size):
    [(name, rule)] = corrections.items()
    run, earlier, patch = start(corrections), [], in_chunks_of(size)
    try:
        for step, k3 in enumerate((0.001, 0.001, 0.05, 0.002)):
            batch = ragged(seed + step, k3=k3)
            expected = reference.METHODS[name](reference_rows(batch), **rule, earlier=earlier)
            assert rejected(run.before_update(as_rollouts(batch), step), batch) == rejected(expected, batch)
            earlier.append(reference_rows(batch))
    finally:
        patch.undo()


@settings(max_examples=30)
@given(corrections=IN_FORWARD_PASS, seed=SEEDS, ranks=st.sampled_from([1, 2, 4]), micro_batch=st.integers(1, 8))
def test_within_the_budget_ranks_and_micro_batches_change_nothing(corrections, seed, ranks, micro_batch):
    [(name, rule)] = corrections.items()
    run, earlier = start(corrections), []
    stages = [PolicyStage(run.config) for _ in range(ranks)]
    for step in range(3):
        batch = sampled_batch(seed + step, [64] * 40, 0.0002 * 2**step, broken=[seed % 40] * (step > 0))
        expected = reference.METHODS[name](reference_rows(batch), **rule, earlier=earlier, in_forward_pass=True)
        found = rejected(update(run, stages, batch, micro_batch)[0], batch)
        assert not step or seed % 40 in found
        # The budget is kept on each rank, and in the first update of the rows so far.
        if len(rejected(expected, batch)) <= (2 if step else 1):
            assert found == rejected(expected, batch)
        earlier.append(reference_rows(batch))


@pytest.mark.parametrize("recipe", REJECTING)
def test_a_lasting_jump_costs_the_budget_and_then_becomes_the_level(recipe):
    run = start(load_recipes(recipe).corrections)
    stages = [PolicyStage(run.config) for _ in range(2)]
    shares = []
    for step, k3 in enumerate([0.001] * 8 + [0.1] * 10):
        metrics = update(run, stages, sampled_batch(step, [512] * 20, k3), micro_batch=4)[1]
        shares.append(metrics["tim/rejected_sequence_ratio"])
    assert max(shares[1:8]) <= 0.05
    assert shares[8] == max(shares) == 0.2
    assert shares[-1] <= 0.05


LENGTHS = {
    "short": [4] * 128,
    "medium": [256] * 64,
    "long": [8192] * 16,
    "mixed": [8192 >> (row % 12) for row in range(24)],
}


@pytest.mark.parametrize("k3", [0.0005, 0.0015, 0.0035])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_each_recipe_keeps_a_healthy_batch_and_those_that_reject_drop_a_broken_row(k3, lengths):
    healthy = sampled_batch(0, LENGTHS[lengths], k3)
    assert quietly(healthy).metrics["tim/k3"] == pytest.approx(k3, rel=0.4)
    broken = sampled_batch(0, LENGTHS[lengths], k3, broken=[3])
    for recipe in RECIPES:
        config = load_recipes([recipe, {"guard": "none"}])
        metrics = correct(config, **healthy).metrics
        assert metrics["tim/rejected_sequence_ratio"] <= (0 if lengths == "long" else 0.1), recipe
        assert metrics["tim/dropped_token_ratio"] <= 0.1, recipe
        if recipe in REJECTING:
            assert not correct(config, **broken).keep[3].any(), recipe


@pytest.mark.parametrize("recipe", REJECTING)
def test_nothing_is_dropped_with_no_mismatch_no_tokens_or_one_row(recipe):
    corrections, batch = load_recipes(recipe).corrections, sampled_batch(0, [16] * 8, 0.0)
    assert quietly(batch, corrections).keep.all()
    assert all(map(math.isfinite, quietly(batch | {"mask": ~batch["mask"]}, corrections).metrics.values()))
    assert quietly(sampled_batch(0, [16], 0.01, broken=[0]), corrections).keep.all()
