import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from tests.batches import from_ratios, quietly, random_batch, reference_rows
from tim_plugin.data import chunks
from tim_plugin.data.accumulator import merge
from tim_plugin.step import metrics


def options(**choices):
    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})


OPTIONS = {
    "tis": options(
        level=["token", "sequence", "geometric"], action=["clip", "mask"], lower=[None, 0.5, 0.9], upper=[None, 1.1, 2]
    ),
    "sequence_rejection": options(
        ratio=["corr", "ppo"],
        estimator=["k1", "k2", "k3"],
        reduce=["mean", "sum", "max"],
        threshold=[0.003, 0.03, 0.3, "auto"],
    ),
    "m2po": options(variant=["mismatch", "paper"], threshold=[0.0, 0.004, 0.04]),
    "opsm": options(behavior=["rollout", "old"], delta=[0.0, 0.1]),
    "divergence_gate": options(
        measure=["tv", "kl", "max_kl"], level=["token", "sequence"], policy=["old", "current"], threshold=[0.002, 0.02]
    )
    | options(measure=["tv", "kl"], direction=["away"], policy=["old", "current"], threshold=[0.002, 0.02]),
    "ratio_gate": options(level=["token", "geometric", "veto"], lower=[0.5, 0.9, 1.02], upper=[None, 1.1, 2])
    | options(level=["token", "geometric", "veto"], upper=[0.95, 1.5]),
}
SEEDS = st.integers(0, 10_000)


def check(batch, corrections):
    result, rows = quietly(batch, corrections), reference_rows(batch)
    weights = reference.weights(rows, corrections)
    assert result.weights[batch["mask"]].tolist() == pytest.approx([w for row in weights for w in row], rel=1e-5)
    assert not result.weights[~batch["mask"]].any()
    assert torch.equal(result.keep, result.weights > 0)
    expected = reference.mismatch_metrics(rows) | reference.weight_metrics(weights) | reference.policy_metrics(rows)
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", OPTIONS)
@settings(max_examples=150)
@given(data=st.data(), seed=SEEDS)
def test_each_correction_with_every_option(name, data, seed):
    check(random_batch(seed), {name: data.draw(OPTIONS[name])})


@given(corrections=st.fixed_dictionaries({}, optional=OPTIONS), seed=SEEDS)
def test_corrections_multiply_and_each_sees_the_original_mask(corrections, seed):
    check(random_batch(seed), corrections)


@given(tis=OPTIONS["tis"], seed=SEEDS)
def test_clip_ratio_counts_every_token_of_an_offending_sequence(tis, seed):
    batch = random_batch(seed)
    ratios = [ratio for row in reference_rows(batch) for ratio in reference.tis_ratios(row, tis["level"])]
    outside = sum(not (tis["lower"] or 0) <= ratio <= (tis["upper"] or float("inf")) for ratio in ratios)
    assert quietly(batch, {"tis": tis}).metrics["tim/is_clip_ratio"] == pytest.approx(outside / len(ratios))


@pytest.mark.parametrize("corrections", [{"tis": {}, "opsm": {}}, {"m2po": {"threshold": 0.01}}])
def test_working_in_chunks_changes_nothing(monkeypatch, corrections):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 30)
    check(random_batch(1, rows=9), corrections)


def test_sums_of_unequal_parts_give_the_metrics_of_the_whole():
    batch, corrections = random_batch(2, rows=9), {"tis": {"upper": 1.2}, "opsm": {"delta": 0.0}}
    parts = [quietly({k: v[rows] for k, v in batch.items()}, corrections) for rows in (slice(2), slice(2, 9))]
    assert metrics.report(merge(part.sums for part in parts)) == pytest.approx(quietly(batch, corrections).metrics)


def test_of_two_rows_that_begin_alike_m2po_empties_the_later():
    batch = from_ratios([[1.3, 1.0], [1.3, 3.0], [1.0, 1.0]])
    rows = reference.rows_of(batch["mask"], batch["rollout_log_probs"], batch["old_log_probs"])
    expected = [[1, 1], [0, 0], [1, 1]]
    assert reference.m2po(rows, threshold=0.02) == expected
    assert quietly(batch, {"m2po": {"threshold": 0.02}}).keep.tolist() == expected
