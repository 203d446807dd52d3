"""What it takes to be called healthy, and what the guard's record rules out."""

import copy
import random

import numpy as np
import pytest
import torch

from tests.doctor.records import causes, noisy, save
from tests.doctor.test_diagnosis import found, run
from tests.fixtures.doctor.examine import examine
from tests.fixtures.doctor.models import Checkpoints, pretrained
from tests.fixtures.doctor.system import System
from tim_plugin import use_fp32_lm_head
from tim_plugin.data.route_codec import encode_routes
from tim_plugin.doctor.evidence import captures
from tim_plugin.doctor.report import page, terminal

ROUTES = encode_routes(torch.ones(103, 1, 1, dtype=torch.int16))


def steps(*noises, **facts):
    """k3 is about half the square of the noise."""
    return [row for step, each in enumerate(noises, 1) for row in noisy(8, 50, each, step, step=step, **facts)]


def with_k3(k3, **facts):
    return noisy(16, 100, (2 * k3) ** 0.5, **facts)


@pytest.mark.parametrize(
    ("facts", "limit"),
    [({}, 0.005), ({"routes": ROUTES}, 0.002), ({"temperature": 0.8}, 0.005 / 0.64), ({"temperature": 0.3}, 0.01)],
    ids=range(4),
)
def test_the_limit_follows_the_kind_of_run_and_stays_under_the_reported_collapse(facts, limit):
    below, above = (examine(with_k3(factor * limit, **facts), None).as_json() for factor in (0.85, 1.2))
    assert below["healthy"] and below["verdict"].startswith("Healthy") and below["limit"]["k3"] == pytest.approx(limit)
    assert (above["healthy"], above["verdict"], causes(above)) == (False, "A gap that I cannot explain.", ["unknown"])
    assert above["limit"]["basis"] in above["findings"][0]["evidence"] and "--model" in above["findings"][0]["fix"]


def test_float16_on_both_sides_has_a_lower_limit():
    assert examine(with_k3(0.002, engine_dtype="bfloat16", trainer_dtype="float32"), None).healthy
    assert not examine(with_k3(0.002, engine_dtype="float16", trainer_dtype="float16"), None).healthy


def test_an_eightfold_creep_is_not_healthy_though_every_step_is_within_the_limit():
    result = examine(steps(*np.geomspace(0.03, 0.03 * 8**0.5, 40)), None).as_json()
    assert (result["healthy"], result["jumps"], len(result["creeps"])) == (False, [], 1)


def test_a_gap_on_one_token_in_a_hundred_is_not_healthy():
    records = noisy(16, 100)
    for record in records:
        record["trainer_log_probs"][50] -= 4
    assert found(examine(records, None)) == [("unknown", "unknown")]


def test_one_large_step_is_not_lost_in_the_mean():
    [finding] = examine(steps(0.13, *[0.02] * 9), None).findings
    assert finding.cause == "unknown" and "at step 1, above 0.005" in finding.evidence


@pytest.mark.parametrize(
    ("noises", "jumps"),
    [
        ([0.04] * 8 + [0.15] * 4, [(9, 12)]),
        ([0.01] * 6 + [0.035] * 3, [(7, 9)]),
        ([0.03, 0.03 * 3**0.5], [(2, 2)]),
        ([0.02] * 3 + [0.05] + [0.02] * 9 + [0.05] * 2, [(4, 4), (14, 15)]),
        ([0.04] * 60, []),
        ([0.03 + 0.0005 * step for step in range(30)], []),
        ([0.06, 0.02, 0.02], []),
        ([0, 0, 0.001], []),
    ],
    ids=range(8),
)
def test_a_jump_is_reported_with_its_step(noises, jumps, monkeypatch):
    monkeypatch.setattr(captures, "_BLOCK_BYTES", 30_000)  # which cuts through steps
    diagnosis = examine(steps(*noises), None)
    assert [(jump["step"], jump["last_step"]) for jump in diagnosis.as_json()["jumps"]] == jumps
    assert diagnosis.healthy == (not jumps)
    assert all(f"at step {step}." in diagnosis.verdict for step, _ in jumps)


def test_one_flipped_expert_is_no_jump():
    records = steps(0.03, 0.03, 0.03)
    records[-1]["trainer_log_probs"][9] -= 1.5
    assert examine(records, None).healthy


def test_quantisation_explains_a_large_gap_and_does_not_make_it_healthy(tim, tmp_path):
    capture = save(tmp_path / "capture", with_k3(0.08, quantization="fp8"))
    code, result = tim("doctor", capture)
    assert (code, causes(result)) == (1, ["precision"]) and "+tim@tim=tis" in result["findings"][0]["fix"]
    assert tim("calibrate", capture)[0] == 0
    assert examine(with_k3(0.002, quantization="fp8"), None).healthy
    assert found(examine(with_k3(0.8, quantization="fp8"), None)) == [("unknown", "unknown")]
    assert "at step 3" in examine(steps(0.15, 0.15, 0.3, quantization="fp8"), None).findings[0].evidence


def test_lag_excuses_a_large_gap_only_beside_tokens_of_the_current_weights():
    def lagging(step, lag):
        return noisy(noise=0.5 if lag else 0.02, step=step, weight_versions=[step - 1 - lag] * 27)

    mixed = examine(lagging(5, 1) + lagging(5, 0), None)
    assert mixed.healthy and any("the 50% of the tokens" in each for each in mixed.untested)
    [finding] = examine(lagging(1, 0) + lagging(2, 1) + lagging(3, 1), None).findings
    assert finding.cause == "unknown" and "Lag may explain it" in finding.evidence


def test_each_verdict_says_what_it_saw_and_what_it_could_not_test(dense):
    diagnosis = examine(noisy(4) + noisy(1, trainer_log_probs=None), None)
    assert (diagnosis.as_json()["rows"], diagnosis.as_json()["tokens"]) == (5, 120)
    for text in (" ".join(terminal.summary(diagnosis).split()), page.render(diagnosis, "capture")):
        assert "5 trajectories, 120 sampled tokens" in text and "Not tested" in text
        assert all(each in text for each in ("need --model", "two steps", "weight sync", "24 tokens", "96 tokens"))
    records = [record | {"step": step, "sync_verified": 1} for step in (4, 5) for record in run(dense)]
    assert examine(records, dense).untested == []
    [untested] = examine(records, Checkpoints("qwen3", dense.versions[-1:])).untested
    assert "--earlier" in untested


def sampled(versions, engine=torch.float32, rows=16, **settings):
    system = System(Checkpoints("qwen3", versions), random.Random(0), rows, 24, **settings)
    system.engine.version = system.trainer.version = len(versions) - 1
    system.engine.dtype, system.trainer.dtype = engine, torch.float32
    return system.run()


def coarse(dense, offset):
    """Two versions of a model that is as sensitive to bfloat16 as GPT-2, by a large term common to all logits."""
    versions = copy.deepcopy(dense.versions[-2:])
    for model in versions:
        model.lm_head.weight += offset * torch.randn(64, generator=torch.Generator().manual_seed(0))
    return versions


@pytest.mark.parametrize(("offset", "expected"), [(10, []), (16, ["unknown"])])
def test_a_model_s_own_rounding_raises_the_limit_but_not_past_the_ceiling(dense, offset, expected):
    versions = [model.bfloat16().float() for model in coarse(dense, offset)[-1:]]
    records = sampled(versions, torch.bfloat16)
    assert not examine(records, None).healthy
    assert causes(examine(records, Checkpoints("qwen3", versions)).as_json()) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"cache_version": 0}, [("stale_prefix_cache", "engine")]),
        ({"drops_token": True}, [("unknown", "engine")]),
        ({"engine": torch.bfloat16}, []),
        ({"engine": torch.float16}, []),
    ],
    ids=range(4),
)
def test_a_fault_no_larger_than_bfloat16_s_rounding_shows_in_a_float32_run(dense, settings, expected):
    versions = coarse(dense, 3)
    records = sampled(versions, **settings)
    assert examine(records, None).healthy
    assert found(examine(records, Checkpoints("qwen3", versions))) == expected


@pytest.mark.slow
def test_under_a_float32_head_a_stale_prefix_cache_on_distilgpt2_shows_though_it_is_below_the_limit():
    checkpoints = pretrained("distilbert/distilgpt2", rate=5e-5)

    def records(cache_version):
        system = System(checkpoints, random.Random(1), rows=8, cache_version=cache_version)
        for side in (system.engine, system.trainer):
            side.version, side.edits = 1, [use_fp32_lm_head]
        return [record | {"fp32_lm_head": True} for record in system.run()]

    stale, latest = records(0), Checkpoints("gpt2", checkpoints.versions[1:])
    assert examine(records(None), latest).healthy and examine(stale, None).healthy
    assert not examine(stale, latest).healthy
    assert found(examine(stale, checkpoints)) == [("stale_prefix_cache", "engine")]


@pytest.mark.parametrize(
    ("noises", "verified", "suspects"),
    [
        ((0.028, 0.167, 0.19), None, ("stale_weights",)),
        ((0.028, 0.167, 0.19), 0.5, ("stale_weights",)),
        ((0.028, 0.167, 0.19), 1, ("precision",)),
        ((0.028, 0.028, 0.19), 1, ()),
    ],
)
def test_a_gap_that_opens_has_suspects_and_verified_weights_are_none(noises, verified, suspects):
    [finding] = examine(steps(*noises, sync_verified=verified), None).findings
    assert (finding.cause, finding.side, finding.suspects) == ("unknown", "unknown", suspects)


@pytest.mark.parametrize("name", ["4 behind", "shards swapped"])
def test_no_experiment_blames_weights_that_the_guard_verified(dense, name):
    records = [record | {"sync_verified": 1.0} for record in run(dense, name)]
    assert found(examine(records, dense)) == [("unknown", "engine")]


def test_updates_that_are_lost_in_the_engine_s_rounding_are_precision_though_the_old_weights_fit_too(dense):
    start = copy.deepcopy(dense.versions[-1]).bfloat16().float()
    master, ids = copy.deepcopy(start).requires_grad_(), torch.tensor([dense.passage(random.Random(0), 400)])
    master(input_ids=ids, labels=ids).loss.backward()
    for weight in master.requires_grad_(False).parameters():
        weight -= 0.0019 * weight.abs() * weight.grad.sign()  # just under half of bfloat16's finest step
    before = [record | {"step": 1, "weight_versions": None} for record in sampled([start], torch.bfloat16)]
    records = before + sampled([start, master], torch.bfloat16, rows=96)  # so small a k3 needs many tokens
    assert not examine(records, None).healthy
    diagnosis = examine(records, Checkpoints("qwen3", [start, master]))
    assert found(diagnosis) == [("precision", "engine")] and diagnosis.findings[0].tested


def test_two_shifted_rows_show_among_twelve_long_ones_whose_routes_outweigh_the_sample(tim, tmp_path, monkeypatch):
    """Rows of 2,400 tokens against a tenth of the room: the proportions of rows of 24,000."""
    for name in ("_SAMPLE_BYTES", "_WORST_BYTES", "_BLOCK_BYTES"):
        monkeypatch.setattr(captures, name, getattr(captures, name) // 10)
    records = noisy(12, 2400, routes=encode_routes(torch.full((2403, 60, 8), 383, dtype=torch.int16)))
    for record in records[5:7]:
        record["rollout_log_probs"][3:] = [*record["rollout_log_probs"][4:], -1.0]
    [finding] = tim("doctor", save(tmp_path / "capture", records))[1]["findings"]
    assert finding["cause"] == "token_shift" and "In 2 rows" in finding["evidence"]
