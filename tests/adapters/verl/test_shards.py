"""What the training ranks find in their shards is what the driver would find in the whole batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.batches import random_batch
from tests.corrections.test_against_reference import SEEDS
from tests.step.test_chunks import EARLY, as_rollouts
from tim_adapters.verl.actor.shards import weigh_shard
from tim_adapters.verl.sampled import Sampled
from tim_adapters.verl.trainer.shards import combined
from tim_plugin.config import parse_config
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.run_info import RunInfo
from tim_plugin.run import Run
from tim_plugin.step.packed import can_correct_shards, correct_rows

ROWWISE = {
    name: options.filter(lambda chosen: "auto" not in chosen.values())
    for name, options in EARLY.items()
    if name != "m2po"
}
TIS = {"corrections": {"tis": {}}}
AUTO = TIS | {"implied": ["tis"], "token_passthrough": True}
# The queue's indexes are in no order.
INDEXES = [40, 7, 12, 3, 99, 8, 21, 5, 60]
SHARDS = [[0, 1], [2], [3, 4, 5, 6, 7, 8]]


def nested(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def queued(rollouts, rows=range(9)):
    columns = {
        "loss_mask": rollouts.mask,
        "rollout_log_probs": rollouts.rollout_log_probs,
        "old_log_probs": rollouts.old_log_probs,
    }
    return Sampled(
        [INDEXES[row] for row in rows],
        [rollouts.token_ids[row] for row in rows],
        [rollouts.audits[row] for row in rows],
        {name: nested(values[row] for row in rows) for name, values in columns.items()},
    )


def in_ranks(config, rollouts):
    """The recompute's output has a log-prob for each position, of the token that follows it."""
    weights = []
    reports = []
    for rows in SHARDS:
        sampled = queued(rollouts, rows)
        old = sampled.columns.pop("old_log_probs")
        output = nested(torch.cat([row, torch.tensor([-9.0])]) for row in old.unbind())
        own, report = weigh_shard(config, sampled, output, 0)
        weights += own.unbind()
        reports.append(report)
    return weights, reports


def batch_of(seed):
    return as_rollouts({name: values.float() for name, values in random_batch(seed, rows=len(INDEXES)).items()})


@given(corrections=st.fixed_dictionaries({}, optional=ROWWISE), seed=SEEDS)
def test_the_weights_totals_and_gaps_are_the_whole_batch_s(corrections, seed):
    config = parse_config({"corrections": corrections})
    rollouts = batch_of(seed)
    assert can_correct_shards(config)
    weights, reports = in_ranks(config, rollouts)
    measured = combined(reports[::-1], queued(rollouts))
    expected, totals = correct_rows(config, rollouts, "tokens")
    torch.testing.assert_close(torch.cat(weights), torch.cat(expected), rtol=1e-5, atol=0)
    # These two only tell log-probs from filler, by being 0 or not.
    for name in ("rollout_log_probs_total", "old_log_probs_total"):
        assert bool(measured.totals.pop(name)) == bool(totals.pop(name))
    assert measured.totals == pytest.approx(totals, rel=1e-5, abs=1e-6)
    assert measured.gaps == [rollouts.gap(row, rollouts.old_log_probs) for row in range(len(INDEXES))]


def test_token_weights_are_the_same_bits():
    config = parse_config(TIS)
    weights, _ = in_ranks(config, batch_of(1))
    assert torch.cat(weights).equal(torch.cat(correct_rows(config, batch_of(1), "tokens")[0]))


@pytest.mark.parametrize(
    "block",
    [
        {"corrections": {"m2po": {"variant": "mismatch"}}},
        {"corrections": {"sequence_rejection": {"threshold": "auto"}}},
        TIS | {"denominator": "kept"},
        {"bypass": True},
    ],
)
def test_what_needs_the_whole_batch_stays_in_the_driver(block):
    assert not can_correct_shards(parse_config(block))


@pytest.mark.parametrize("column", ["loss_mask", "rollout_log_probs", "old_log_probs"])
def test_the_reports_are_not_used_for_a_batch_that_has_changed_since(column):
    rollouts = batch_of(1)
    _, reports = in_ranks(parse_config(TIS), rollouts)
    sampled = queued(rollouts)
    sampled.columns[column].values()[3] += 1
    assert combined(reports, sampled) is None


def test_nor_for_other_rows():
    rollouts = batch_of(1)
    _, reports = in_ranks(parse_config(TIS), rollouts)
    assert combined(reports[1:], queued(rollouts)) is None
    assert combined(reports, queued(rollouts, range(8))) is None
    assert combined([], queued(rollouts)) is None


def before_update(block, rollouts, folder, uses_ranks):
    config = parse_config(block)
    if uses_ranks:
        rollouts.measured = combined(in_ranks(config, rollouts)[1], queued(rollouts))
    run = Run(config, RunInfo(1.0), "tokens", folder, writes=False)
    return run.before_update(rollouts, 1), run.end_step()


def test_the_driver_computes_no_weights_for_a_sound_batch(tmp_path):
    weights, metrics = before_update(AUTO, batch_of(1), tmp_path, uses_ranks=True)
    _, expected = before_update(AUTO, batch_of(1), tmp_path, uses_ranks=False)
    assert weights == []
    del metrics["tim/guard/seconds"], expected["tim/guard/seconds"]
    assert metrics == pytest.approx(expected, rel=1e-5)


def altered(rollouts):
    rollouts.audits[rollouts.real_rows[0]] = Audit("turn 1: at index 2", [])
    return rollouts


def with_nan(rollouts):
    rollouts.rollout_log_probs[rollouts.real_rows[0]][-1] = torch.nan
    return rollouts


@pytest.mark.parametrize("spoil", [altered, with_nan])
def test_it_replaces_the_ranks_weights_where_some_tokens_are_to_be_trained_uncorrected(spoil, tmp_path):
    weights, _ = before_update(AUTO, spoil(batch_of(1)), tmp_path, uses_ranks=True)
    expected, _ = before_update(AUTO, spoil(batch_of(1)), tmp_path, uses_ranks=False)
    assert weights[batch_of(1).real_rows[0]][-1] == 1
    assert torch.cat(weights).equal(torch.cat(expected))
