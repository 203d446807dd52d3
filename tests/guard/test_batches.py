"""The guard in a `Run`, on batches from the benchmark's sampler and trainer."""

import gc
import random
import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import pytest
import torch

from tests.doctor.records import causes, noisy, save
from tests.fixtures.doctor.faults import FAULTS, HEALTHY
from tests.fixtures.doctor.system import System
from tim_plugin import TimError, fingerprint
from tim_plugin.config import parse_config
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.record import read_record, record_files
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.readers import read_rows
from tim_plugin.guard import alarms
from tim_plugin.guard.alarms import Guard
from tim_plugin.run import Run


def sample(checkpoints, name="bf16"):
    system = System(checkpoints, random.Random(0), rows=8, tokens=24)
    next(fault for fault in (*FAULTS, *HEALTHY) if fault.name == name).inject(system)
    return system.run()


def rollouts_of(records, dtype=torch.float32):
    starts = [record["mask"].index(1) for record in records]

    def column(key):
        return torch.tensor([record[key][start:] for record, start in zip(records, starts, strict=True)])

    return Rollouts(
        ids=[f"row{index}" for index in range(len(records))],
        token_ids=[torch.tensor(record["token_ids"]) for record in records],
        prompt_lengths=starts,
        mask=column("mask"),
        rollout_log_probs=column("rollout_log_probs").to(dtype),
        old_log_probs=column("trainer_log_probs").to(dtype),
        advantages=column("mask").float(),
        audits=[Audit(None, [(0, len(each["mask"]), each.get("weight_versions", [4])[-1])]) for each in records],
        trainer_version=4,
    )


def step(run, records, number=5, dtype=torch.float32):
    run.before_update(rollouts_of(records, dtype), number)
    return run.end_step()


@pytest.fixture
def start(tmp_path):
    def start(block, **facts):
        return Run(parse_config(block), RunInfo(1.0, **facts), "tokens", tmp_path)

    return start


@pytest.mark.parametrize(
    ("name", "facts"), [("bf16", {"max_lag": 0}), ("async, all lag", {}), ("4-bit weights", {"quantization": "int4"})]
)
def test_rounding_and_what_is_configured_raise_no_alarm(dense, start, tmp_path, name, facts):
    assert step(start({"guard": "stop"}, **facts), sample(dense, name))["tim/guard/anomalies"] == 0
    assert not (tmp_path / "anomalies").exists()


def test_a_synchronous_run_may_not_lag(dense, start):
    with pytest.raises(TimError, match=r"stale_weights.*version 1 when the trainer is at version 4"):
        step(start({"guard": "stop"}, max_lag=0), sample(dense, "async, all lag"))


def test_an_anomaly_is_named_saved_and_acted_on_as_configured(dense, start, tmp_path, capsys, tim):
    records = sample(dense, "engine +1")
    assert "tim/guard/anomalies" not in step(start({"guard": "none"}), records)
    assert not capsys.readouterr().err
    assert step(start({}), records)["tim/guard/anomalies"] == 1
    [saved] = (tmp_path / "anomalies").iterdir()
    warning = capsys.readouterr().err
    assert (
        "Step 5: the guard found an anomaly. Likely cause: token_shift." in warning and f"tim doctor {saved}" in warning
    )
    assert causes(tim("doctor", saved)[1]) == ["token_shift"]
    with pytest.raises(TimError, match=r"(?s)token_shift.*tim.guard=warn"):
        step(start({"guard": "stop"}), records)


def test_a_broken_sync_is_told_at_once_and_travels_with_the_next_capture(start, tmp_path, capsys, tim):
    run = start({"guard": "stop"})
    versions = {version: fingerprint({"w": torch.arange(8.0) + version}) for version in (3, 4)}
    for version, sent in versions.items():
        run.guard.syncs.check(sent, {"engine 0": [sent], "engine 1": [versions[3]]}, version)
    assert "sync of version 4, engine 1 still holds version 3 of w on rank 0." in capsys.readouterr().err
    with pytest.raises(TimError, match="Likely cause: stale_weights"):
        step(run, noisy())  # whose log-probs show nothing
    assert "engine 1 still holds" in tim("doctor", tmp_path / "anomalies")[1]["findings"][0]["evidence"]


def test_what_a_sync_left_unchecked_is_named_once_and_counts_against_the_ratio(start, capsys):
    run = start({"guard": "stop"})
    sent = {f"layers.{layer}.{name}.weight": torch.randn(8, 8) for layer in (0, 1) for name in ("up_proj", "o_proj")}
    held = {name: each.to(torch.float8_e4m3fn if "up" in name else torch.float32) for name, each in sent.items()}
    for version in (0, 1):
        run.guard.syncs.check(fingerprint(sent), {"engine 0": [fingerprint(held)]}, version)
    said = "has not verified 20% of the bytes that engine 0 holds (quantised): layers.*.up_proj.weight."
    assert "".join(capsys.readouterr()).count(said) == 1
    assert step(run, noisy())["tim/guard/sync_verified_ratio"] == run.guard.sync_verified == pytest.approx(0.8)


def test_a_lasting_anomaly_is_told_and_saved_less_and_less_often(start, tmp_path, capsys):
    run, records = start({}), noisy(noise=0.5)
    assert sum(step(run, records, number)["tim/guard/anomalies"] for number in range(1, 41)) == 40
    saved = sorted(int(path.name.split("-")[1]) for path in (tmp_path / "anomalies").iterdir())
    assert saved == [1, 2, 4, 8, 16, 32]
    assert capsys.readouterr().err.count("found an anomaly") == len(saved)


def test_anomalies_share_the_captures_budget_and_keep_a_part_of_it(start, tmp_path, capsys):
    def size(pattern):
        return sum(path.stat().st_size for path in tmp_path.glob(pattern))

    budget, records = 100_000, noisy(noise=0.5)
    alone = start({"capture": {"total_bytes": budget // 5}})
    for number in range(1, 65):
        step(alone, records, number)
    assert 0 < size("anomalies/*") <= budget // 5
    assert "No capture was saved: there is no room" in capsys.readouterr().err

    for path in tmp_path.glob("anomalies/*"):
        path.unlink()
    (tmp_path / "step-0000001-earlier.jsonl").write_bytes(bytes(budget))
    beside_captures = start({"capture": {"total_bytes": budget}})
    for number in range(1, 65):
        step(beside_captures, records, number)
    assert 0 < size("anomalies/*") <= budget // 10


def test_no_anomaly_is_saved_on_a_disk_that_is_nearly_full(start, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert step(start({}), noisy(noise=0.5))["tim/guard/anomalies"] == 1
    assert not list(tmp_path.glob("anomalies/*"))


@pytest.mark.parametrize("steps", [60, pytest.param(10_000, marks=[pytest.mark.slow, pytest.mark.sweep])])
def test_memory_stays_flat_under_an_alarm_at_every_step(start, steps):
    run, records = start({}), noisy(8, noise=0.5)

    def held_after(numbers):
        for number in numbers:
            sent = fingerprint({"w": torch.arange(8.0) + number})
            run.guard.syncs.check(sent, {"engine 0": [sent]}, number)
            assert step(run, records, number)["tim/guard/anomalies"] == 1
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4,096 names that torch and numpy have looked up
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = held_after(range(steps // 2))
        growth = held_after(range(steps // 2, steps)) - settled
    finally:
        tracemalloc.stop()
    print(f"{growth} bytes more after {steps} steps than after {steps // 2}")
    assert growth < 8_000


def test_a_gap_that_opens_makes_the_sync_a_suspect_when_that_cannot_be_read(dense, start):
    run = start({"guard": "stop"})
    step(run, sample(dense), 4)
    with pytest.raises(TimError, match=r"cause is unknown.*at step 5.*Suspect, not shown: stale_weights"):
        step(run, sample(dense, "4 behind"))


def test_one_broken_row_in_a_large_batch_is_examined(start):
    records = noisy(1000)
    records[777]["rollout_log_probs"][15:] = [0.0] * 12
    with pytest.raises(TimError, match=r"filler_log_probs.*trajectory row777, token 15"):
        step(start({"guard": "stop"}), records)


def test_a_filter_that_discards_most_rows_is_an_alarm_and_the_metrics_are_from_before_it(start, capsys):
    records = noisy(7, noise=0.001) + noisy(13, noise=0.05)
    metrics = step(start({"corrections": {"sequence_rejection": {"threshold": 1e-4}}}), records)
    assert "anomaly. A correction discards 65% of the batch's rows" in capsys.readouterr().err
    assert (metrics["tim/rejected_sequence_ratio"], metrics["tim/guard/anomalies"]) == (0.65, 1)
    assert metrics["tim/k3"] == step(start({}), records)["tim/k3"] > 5e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_log_probs_of_any_type_are_examined_in_a_batch_larger_than_the_sample(start, dtype):
    records = noisy(200)
    records[177]["rollout_log_probs"][15:] = [0.0] * 12
    with pytest.raises(TimError, match=r"filler_log_probs.*trajectory row177"):
        step(start({"guard": "stop"}), records, dtype=dtype)


def test_a_failure_of_the_guard_ends_only_a_run_that_is_set_to_stop(start, monkeypatch, capsys):
    monkeypatch.setattr(alarms, "judge", lambda _: 1 / 0)
    metrics = step(start({}), noisy())
    assert metrics["tim/guard/errors"] == 1 and metrics["tim/k3"] > 0
    assert "so this batch is not checked: ZeroDivisionError" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        step(start({"guard": "stop"}), noisy())


def test_anomalies_are_kept_apart_from_the_captures_and_written_by_one_rank(tmp_path):
    config = parse_config({"capture": {"dir": str(tmp_path)}})
    for writes in (True, False):
        run = Run(config, RunInfo(1.0), "tokens", tmp_path / "checkpoints", writes)
        assert step(run, noisy(noise=0.5))["tim/guard/anomalies"] == 1
        run.close()
    assert [path.name[:4] for path in tmp_path.glob("*.jsonl")] == ["step"]
    assert len(list((tmp_path / "anomalies").iterdir())) == 1


def confident(rows, tokens=200):
    """Nine tokens in ten are all but certain, as a trained policy's are."""
    records = noisy(rows, tokens)
    for number, record in enumerate(records):
        for index in random.Random(number).sample(range(3, tokens + 3), tokens * 9 // 10):
            record["rollout_log_probs"][index] = record["trainer_log_probs"][index] = -1e-4 * (1 + index % 7)
    return records


@pytest.mark.parametrize(("count", "facts"), [(8, {}), (1, {}), (1, {"quantization": "fp8"})])
def test_a_few_shifted_rows_among_256_are_found_and_named(start, tmp_path, tim, count, facts):
    records = confident(256)
    assert step(start({"guard": "stop"}, **facts), records)["tim/guard/anomalies"] == 0
    for record in records[100 : 100 + count]:
        record["rollout_log_probs"][3:] = [*record["rollout_log_probs"][4:], -1e-4]
    with pytest.raises(TimError, match=rf"token_shift. In {count} rows.*trajectory row10"):
        step(start({"guard": "stop"}, **facts), records)
    assert causes(tim("doctor", tmp_path / "anomalies")[1]) == ["token_shift"]
    assert causes(tim("doctor", save(tmp_path / "whole", records))[1]) == ["token_shift"]


def test_a_shifted_row_is_found_among_rows_that_lag(start):
    records = [record | {"weight_versions": [3]} for record in confident(256)]
    records[9]["rollout_log_probs"][3:] = [*records[9]["rollout_log_probs"][4:], -1e-4]
    with pytest.raises(TimError, match=r"token_shift.*trajectory row9\."):
        step(start({"guard": "stop"}), records)


def test_one_row_with_a_gap_of_no_known_shape_is_named(start):
    records = noisy(256, 60)
    records[31] = noisy(1, 60, noise=0.6)[0]
    with pytest.raises(TimError, match=r"unknown.*trajectory row31\."):
        step(start({"guard": "stop"}), records)


@pytest.mark.parametrize(
    ("facts", "quiet", "loud"), [({}, 0.15, 0.2), ({"quantization": "fp8"}, 0.7, 1.0)], ids=["plain", "quantised"]
)
def test_a_gap_with_no_pattern_is_an_anomaly_above_the_documented_k3(start, facts, quiet, loud):
    assert step(start({}, **facts), noisy(300, noise=quiet))["tim/guard/anomalies"] == 0
    assert step(start({}, **facts), noisy(300, noise=loud))["tim/guard/anomalies"] == 1


@pytest.mark.parametrize(("tokens", "anomalies"), [(1, 0), (3, 1)])
def test_more_than_one_token_in_a_hundred_that_is_not_finite_is_an_anomaly(start, tokens, anomalies):
    records = noisy()
    for record in records[:tokens]:
        record["rollout_log_probs"][5] = float("-inf")
    assert step(start({}), records)["tim/guard/anomalies"] == anomalies


def test_truncation_without_replay_is_an_anomaly_though_it_is_configured(dense, start):
    with pytest.raises(TimError, match="truncated_sampling"):
        step(start({"guard": "stop"}, top_k=5), sample(dense, "configured {'top_k': 5}"))


@pytest.mark.parametrize(("verified", "suspects"), [(1.0, ()), (0.3, ("stale_weights",)), (None, ("stale_weights",))])
def test_the_guard_s_record_rules_out_stale_weights_and_goes_into_each_capture(
    start, tmp_path, monkeypatch, verified, suspects
):
    monkeypatch.setattr(Guard, "sync_verified", verified)
    run = start({"capture": {"dir": str(tmp_path), "every": 1}})
    step(run, noisy(), 4)
    step(run, noisy(noise=0.3))
    run.close()
    [incident] = read_record(record_files(tmp_path), []).incidents
    assert (incident.finding.cause, incident.finding.suspects) == ("unknown", suspects)
    for folder in (tmp_path, tmp_path / "anomalies"):
        assert {row.sync_verified for row in read_rows(folder, [])} == {verified}


@pytest.mark.parametrize("name", ["engine uses 0.87", "repetition 1.3"])
def test_a_gap_that_quantisation_explains_is_not_put_down_to_the_sampler(tmp_path, dense, name):
    def anomalies(quantization):
        facts = RunInfo(1.0, max_lag=0, quantization=quantization)
        return step(Run(parse_config({}), facts, "tokens", tmp_path), sample(dense, name))["tim/guard/anomalies"]

    assert (anomalies(None), anomalies("int4")) == (1, 0)
