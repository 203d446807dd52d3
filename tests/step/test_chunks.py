"""However a batch is cut into chunks, the result is the reference's, and the work follows the real tokens."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.batches import quietly, random_batch, reference_rows
from tests.corrections.test_against_reference import OPTIONS, SEEDS, check
from tests.fixtures.traffic import count
from tim_plugin import Batch, TimConfig, register_correction
from tim_plugin.corrections import m2po
from tim_plugin.data import chunks
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.step import apply, metrics
from tim_plugin.step.packed import correct_rows

EARLY = {
    "tis": OPTIONS["tis"],
    "ratio_gate": OPTIONS["ratio_gate"],
    "m2po": OPTIONS["m2po"].filter(lambda options: options["variant"] == "mismatch"),
    "sequence_rejection": OPTIONS["sequence_rejection"].filter(lambda options: options["ratio"] == "corr"),
}
SIZES = st.sampled_from([1, 20, 50, 1000])


def in_chunks_of(tokens):
    patch = pytest.MonkeyPatch()
    patch.setattr(chunks, "CHUNK_TOKENS", tokens)
    patch.setattr(apply, "_TRIMMED_WIDTH", 1)
    patch.setattr(apply, "_TRIMMED_SHARE", 2)
    return patch


@pytest.fixture
def small_chunks():
    patch = in_chunks_of(1 << 14)
    yield
    patch.undo()


def as_rollouts(batch, width=0):
    lengths = [int(mask.nonzero().max()) + 1 if mask.any() else 0 for mask in batch["mask"]]

    def rows(name):
        return [values[:length] for values, length in zip(batch[name], lengths, strict=True)]

    return Rollouts(
        list(map(str, range(len(lengths)))),
        [torch.zeros(1 + length, dtype=torch.long) for length in lengths],
        [1] * len(lengths),
        *map(rows, ("mask", "rollout_log_probs", "old_log_probs", "mask")),
        [Audit(None, [(1, 1 + length, 0)]) for length in lengths],
        trainer_version=0,
        width=width,
    )


def packed(batch, corrections, width=0, **settings):
    config = TimConfig.model_validate({"corrections": corrections, **settings})
    return correct_rows(config, as_rollouts(batch, width), "tokens")


@given(corrections=st.fixed_dictionaries({}, optional=OPTIONS), seed=SEEDS, size=SIZES)
def test_padded_rows_gathered_by_length(corrections, seed, size):
    patch = in_chunks_of(size)
    try:
        check(random_batch(seed, rows=9), corrections)
    finally:
        patch.undo()


@given(corrections=st.fixed_dictionaries({}, optional=EARLY), seed=SEEDS, size=SIZES)
def test_packed_rows(corrections, seed, size):
    batch, patch = random_batch(seed, rows=9), in_chunks_of(size)
    try:
        weights, sums = packed(batch, corrections, denominator="kept")
    finally:
        patch.undo()
    rows = reference_rows(batch)
    expected = reference.weights(rows, corrections)
    flat = [weight for row in expected for weight in row]
    scale = len(flat) / max(sum(weight > 0 for weight in flat), 1)
    found = torch.cat([row[mask[: len(row)]] for row, mask in zip(weights, batch["mask"], strict=True)])
    assert found.tolist() == pytest.approx([weight * scale for weight in flat], rel=1e-5)
    wanted, report = reference.mismatch_metrics(rows) | reference.weight_metrics(expected), metrics.report(sums)
    assert {name: report[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)


@given(options=OPTIONS["m2po"], seed=SEEDS, size=SIZES, offset=st.sampled_from([0, 0.25]))
def test_m2po_breaks_ties_as_a_stable_sort_does(options, seed, size, offset):
    """Log-probs on a coarse grid, as 16-bit ones are, tie at nearly every cut. With the offset, none is small."""
    batch = random_batch(seed, rows=9)
    batch |= {name: (values * 8).round() / 8 for name, values in batch.items() if name.endswith("log_probs")}
    if offset:
        batch["old_log_probs"] = batch["rollout_log_probs"] - offset
    patch = in_chunks_of(size)
    try:
        kept = quietly(batch, {"m2po": options}).keep
    finally:
        patch.undo()
    assert torch.equal(kept, m2po.by_sorting(Batch(**batch), **options) & batch["mask"])


def long_tailed(width):
    """One row of 2,048 tokens among 255 of 64, padded to `width`."""
    batch = random_batch(0, rows=256, tokens=2048)
    batch["mask"] = torch.arange(2048) < torch.tensor([64] * 100 + [2048] + [64] * 155)[:, None]
    del batch["log_probs"], batch["advantages"]
    return {name: torch.nn.functional.pad(values, (0, width - 2048)) for name, values in batch.items()}


@pytest.mark.parametrize("name", ["tis", "m2po"])
def test_the_drivers_work_follows_the_real_tokens(small_chunks, name):
    batch = long_tailed(2048)
    rollouts, config = as_rollouts(batch), TimConfig.model_validate({"corrections": {name: {}}})
    traffic, real = count(lambda: correct_rows(config, rollouts, "tokens")), batch["mask"].sum()
    padded = as_rollouts(batch | {"mask": torch.ones_like(batch["mask"])})
    assert traffic.moved < count(lambda: correct_rows(config, padded, "tokens")).moved / 12  # of 28 times the tokens
    assert traffic.peak < 4 * real + 60 * chunks.CHUNK_TOKENS
    assert "sort" not in traffic.calls


def test_correct_reads_its_padding_once_and_returns_a_finite_anchor(small_chunks):
    narrow, wide = long_tailed(2048), long_tailed(4096)
    moved = [count(lambda batch=batch: quietly(batch, {"tis": {}})).moved for batch in (narrow, wide)]
    assert moved[1] - moved[0] <= 6 * narrow["mask"].numel()  # the anchor is read, and the mask copied
    wide["old_log_probs"][0, -1] = math.nan
    result = quietly(wide, {"tis": {}})
    assert result.old_log_probs.isfinite().all() and torch.equal(result.keep, wide["mask"])


@pytest.mark.parametrize("rowwise", [False, True])
def test_a_users_correction_sees_the_frameworks_width_and_order(small_chunks, clean_registries, rowwise):
    seen = []

    @register_correction("spy", rowwise=rowwise)
    def spy(batch):
        seen.append(batch.mask)
        return batch.mask

    batch = long_tailed(4096)
    for call in (lambda: packed(batch, {"spy": {}}, width=4096), lambda: quietly(batch, {"spy": {}})):
        seen.clear()
        call()
        assert torch.equal(torch.cat(seen), batch["mask"]) and (len(seen) > 1) == rowwise
