"""The record that a run keeps, and the one verdict that the guard, the doctor and calibrate give from it."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.doctor.records import causes, noisy
from tests.guard.test_batches import step
from tim_plugin import TimError, fingerprint
from tim_plugin.cli import main
from tim_plugin.config import parse_config
from tim_plugin.data import record
from tim_plugin.data.record import read_record, record_files
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.readers import read_rows
from tim_plugin.run import Run

STORED = Path(__file__).parents[1] / "data" / "record-format-1"
KEYS = {name: name for name in ("reward", "entropy", "length", "grad_norm")}
NAMES = [
    *KEYS,
    "k3",
    "k3_on_policy",
    "on_policy_tokens",
    "sample_tokens",
    "sample_k3",
    "sample_k3_squared",
    "uncertainty",
]
NUMBERS = st.sampled_from([0, -1, 5e-324, 1e-3, 1, 500, 1e59, 1e308])


def start(folder, captures=None, guard="warn", **info):
    block = {"guard": guard, "capture": {"dir": captures and str(captures), "every": 1}}
    return Run(parse_config(block), RunInfo(1.0, **info), "tokens", folder)


def train(run, steps, k3=lambda _: 6e-4, held=lambda version: version, reward=lambda _: 0.5):
    """Before each step the trainer sends its version, and the engine then holds `held` of it."""
    reports = []
    for number in steps:
        if run.guard:
            sent, ours = (fingerprint({"w": torch.arange(8.0) + version}) for version in (number - 1, held(number - 1)))
            run.guard.syncs.check(sent, {"engine 0": [ours]}, number - 1)
        reports.append(step(run, noisy(8, 100, (2 * k3(number)) ** 0.5, seed=number), number))
        run.record_metrics(number, {"reward": reward(number), "entropy": 1, "length": 100, "grad_norm": 2}, KEYS)
    run.close()
    return reports


def lose_syncs(version):
    return 1 if version in (2, 3, 4) else version


def incidents(result):
    return [
        [incident[key] for key in ("cause", "side", "first_step", "last_step", "state")]
        for incident in result["incidents"]
    ]


def recorded(folder):
    return read_record(record_files(folder), [])


@pytest.mark.parametrize("guard", ["warn", "none"])
def test_every_run_keeps_a_small_record_that_the_doctor_reads_alone(tmp_path, tim, guard):
    train(start(tmp_path, guard=guard, fp32_lm_head=True), range(1, 11))
    kept = recorded(tmp_path)
    assert kept.settings.info.fp32_lm_head
    assert kept.settings.guard == guard
    assert all(list(kept.series(name)) == list(range(1, 11)) for name in ("k3", *KEYS))
    assert [sync.verified for sync in kept.syncs.values()] == [1] * 10 * (guard == "warn")
    assert record_files(tmp_path)[0].stat().st_size < 1000 + 10 * 500
    code, result = tim("doctor", tmp_path)
    assert (code, result["rows"], result["incidents"]) == (0, 0, [])
    assert main(["doctor", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    assert "Over steps" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("source", ["checkpoints", "captures", "captures alone"])
def test_syncs_that_the_guard_proved_lost_are_the_verdict_though_k3_is_small(tmp_path, tim, source):
    train(start(tmp_path / "checkpoints", tmp_path / "captures"), range(1, 8), held=lose_syncs)
    if source == "captures alone":
        shutil.rmtree(tmp_path / "checkpoints")
        shutil.rmtree(tmp_path / "captures" / "anomalies")
    code, result = tim("doctor", tmp_path / source.split()[0])
    assert (code, causes(result), result["findings"][0]["basis"]) == (1, ["stale_weights"], "proof")
    assert incidents(result) == [["stale_weights", "engine", 3, 5, "passed"]]
    assert tim("calibrate", tmp_path / "captures")[0] == 1
    assert [tim("doctor", tmp_path / "captures", "--step", number)[0] for number in (2, 4, 6)] == [0, 1, 0]


def test_captures_that_only_mark_a_broken_sync_give_its_steps(tmp_path, tim):
    """As releases without the record wrote them: the fault is in the guard's own files alone."""
    (tmp_path / "anomalies").mkdir()
    fault = {"cause": "stale_weights", "evidence": "It holds version 1.", "fix": "Repair it."}
    for number in range(1, 8):
        rows = noisy(step=number, seed=number, sync_verified=float(number not in (3, 4, 5)))
        (tmp_path / f"step-{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "anomalies" / "anomaly-3.jsonl").write_text(json.dumps(noisy(step=3, sync_fault=fault)[0]))
    assert incidents(tim("doctor", tmp_path)[1]) == [["stale_weights", "engine", 3, 5, "passed"]]


def test_a_sync_that_breaks_after_the_last_step_is_recorded(tmp_path, tim):
    run = start(tmp_path)
    train(run, [1, 2])
    run.guard.syncs.check(fingerprint({"w": torch.ones(8)}), {"engine 0": [fingerprint({"w": torch.zeros(8)})]}, 2)
    run.close()
    assert incidents(tim("doctor", tmp_path)[1]) == [["wrong_weights", "engine", 3, 3, "open"]]


def test_an_incident_saves_the_batches_before_it(tmp_path):
    train(start(tmp_path), range(1, 8), k3=lambda number: 0.1 if number == 6 else 6e-4)
    saved = sorted(path.name.split("-")[:2] for path in (tmp_path / "anomalies").iterdir())
    assert saved == [["anomaly", "0000006"], ["before", "0000003"], ["before", "0000004"], ["before", "0000005"]]
    [first, *_] = read_rows(next(tmp_path.glob("anomalies/before-0000005-*")), [])
    assert first.trainer[3:].tolist() == noisy(8, 100, (2 * 6e-4) ** 0.5, seed=5)[0]["trainer_log_probs"][3:]


def creeping(number):
    return np.geomspace(0.0006, 0.013, 60)[number - 1]


def test_a_creep_is_a_suspicion_and_then_a_fault_and_the_baseline_outlasts_a_resume(tmp_path, tim):
    train(start(tmp_path, guard="stop"), range(1, 26), creeping)
    reports = train(start(tmp_path, guard="stop"), range(21, 41), creeping)
    first = 21 + [report["tim/guard/anomalies"] for report in reports].index(1)
    assert 28 <= first <= 38
    with pytest.raises(TimError, match="k3 creeps"):
        train(start(tmp_path, guard="stop"), range(41, 61), creeping)
    code, result = tim("doctor", tmp_path)
    assert (code, causes(result), result["jumps"]) == (1, ["unknown"], [])
    assert [creep["step"] for creep in result["creeps"]] == [first]
    assert [incident["severity"] for incident in result["incidents"]] == ["suspicion", "fault"]


def test_a_run_that_starts_afresh_in_the_same_folder_has_its_own_baseline(tmp_path):
    train(start(tmp_path), range(1, 21), lambda _: 1e-4)
    assert not any(report["tim/guard/anomalies"] for report in train(start(tmp_path), range(1, 6), lambda _: 3e-3))
    assert list(recorded(tmp_path).steps) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("k3", "matched", "anomalies"), [(0.095, None, 0), (0.095, "int8", 1), (0.002, "int8", 0)])
def test_matched_quantisation_has_no_allowance(tmp_path, tim, k3, matched, anomalies):
    run = start(tmp_path, tmp_path / "captures", quantization="int8", matched_quantization=matched)
    assert train(run, [1], lambda _: k3)[0]["tim/guard/anomalies"] == anomalies
    assert ("precision" in causes(tim("doctor", tmp_path)[1])) == (matched is None)


def test_a_mismatch_that_follows_a_collapse_is_said_to(tmp_path, tim):
    (tmp_path / "global_step_2").mkdir()
    (tmp_path / "global_step_4").mkdir()
    train(start(tmp_path), range(1, 9), lambda n: 6e-4 if n < 6 else 0.03, reward=lambda n: 0.6 if n < 5 else 0)
    timeline = tim("doctor", tmp_path)[1]["timeline"]
    assert [timeline[key] for key in ("turned_at", "first_mover", "mismatch", "resume_from")] == [
        5,
        "reward",
        "followed",
        2,
    ]


def test_it_survives_kill_9_and_a_torn_line(tmp_path, tim):
    if not (child := os.fork()):
        try:
            run = start(tmp_path)
            run.close = lambda: None
            train(run, range(1, 5), held=lose_syncs)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with record_files(tmp_path)[0].open("a") as file:
        file.write('{"step":5,"val')
    result = tim("doctor", tmp_path)[1]
    assert incidents(result) == [["stale_weights", "engine", 3, 4, "open"]]
    assert any("torn" in note for note in result["notes"])
    train(start(tmp_path), range(3, 7))
    assert list(recorded(tmp_path).series("reward")) == [1, 2, 3, 4, 5, 6]
    assert incidents(tim("doctor", tmp_path)[1]) == [["stale_weights", "engine", 3, 4, "passed"]]


def test_a_disk_that_fails_or_stalls_costs_no_step_and_no_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "tim").touch()
    run = start(tmp_path)
    train(run, [1])
    assert "record cannot be written" in capsys.readouterr().err
    (tmp_path / "tim").unlink()
    is_back = threading.Event()
    write = record.RecordWriter._write
    monkeypatch.setattr(record.RecordWriter, "_write", lambda self: is_back.wait(60) and write(self))
    step(run, noisy(), 2)
    assert not record_files(tmp_path)
    is_back.set()
    run.close()
    assert list(recorded(tmp_path).series("k3")) == [1, 2]


def test_an_incident_whose_first_line_is_damaged_still_counts(tmp_path, tim):
    [path] = record_files(STORED)
    (tmp_path / path.name).write_text(path.read_text().replace('"cause"', '"ca'))
    code, result = tim("doctor", tmp_path)
    assert (code, incidents(result)) == (1, [["unknown", "unknown", 3, 5, "passed"]])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(-1, 12), st.dictionaries(st.sampled_from(NAMES), NUMBERS)), max_size=30))
def test_any_numbers_in_a_record_get_a_verdict(tmp_path, tim, entries):
    lines = [{"type": "step", "step": number, "values": values} for number, values in [(1, {"k3": 0}), *entries]]
    (tmp_path / "a.record").write_text("\n".join(map(json.dumps, lines)))
    assert tim("doctor", tmp_path)[0] in (0, 1)


@pytest.mark.parametrize("has_captures", [False, True])
def test_a_record_alone_asks_for_captures_only_if_the_run_wrote_none(tmp_path, capsys, has_captures):
    train(start(tmp_path / "run", tmp_path / "captures" if has_captures else None), [1, 2])
    capsys.readouterr()
    main(["doctor", str(tmp_path / "run")])
    printed = " ".join(capsys.readouterr().out.split())
    assert ("++tim.capture.dir" in printed) != has_captures
    assert ("pass the folder of its captures" in printed) == has_captures
    assert "0 trajectories" not in printed


def test_a_value_that_is_not_finite_is_marked(tmp_path):
    train(start(tmp_path), [1], reward=lambda _: float("nan"))
    assert recorded(tmp_path).steps[1]["reward_non_finite"] == 1


def test_format_1_opens_whole_and_a_later_one_is_refused(tmp_path, tim):
    result = tim("doctor", STORED)[1]
    assert incidents(result) == [["stale_weights", "engine", 3, 5, "passed"]]
    assert not any("damaged" in note for note in result["notes"])
    [path] = record_files(STORED)
    (tmp_path / path.name).write_text(
        path.read_text().replace('"format":1', '"format":2,"new":[]').replace('"guard"', '"g"')
    )
    code, error = tim("doctor", tmp_path)
    assert code == 2
    assert "format 2" in error
