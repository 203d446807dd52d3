"""A real run whose weight sync breaks after step 3."""

import json
import re
import shlex

import pytest

from tests.training import ACTOR, diagnoses, train
from tim_plugin.cli import main
from tim_plugin.data.record import read_record, record_files

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_moe):
    return train(
        tmp_path_factory.mktemp("guard"),
        tiny_moe,
        "+tim=tis",
        "++tim.guard=stop",
        f"{ACTOR}.optim.lr=5e-3",
        steps=6,
        watchers=("spy", "broken_sync"),
        env={"BROKEN_FROM": "3"},
        fails=True,
    )


def test_the_steps_before_the_break_are_verified_and_quiet(run):
    assert "guard: stop; checks each batch, and each weight sync" in run.log
    assert {(step["tim/guard/anomalies"], step["tim/guard/sync_verified_ratio"]) for step in run.steps.values()} == {
        (0, 1)
    }


def test_the_guard_says_so_at_the_sync_and_stops_before_the_next_update(run):
    assert re.search(r"A weight sync did not land.*sync of version 3, engine 0 still holds version 2 of", run.log)
    assert "TimError: Step 4: the guard found an anomaly. Likely cause: stale_weights." in run.log
    assert list(run.steps) == [update["step"] for update in run.updates] == [1, 2, 3]


def test_the_live_diagnosis_adds_the_first_module(run):
    [live] = diagnoses(run.folder / "checkpoints")
    assert (live["step"], live["findings"][0]["cause"], live["findings"][0]["side"]) == (4, "stale_weights", "engine")
    assert "layers.0" in live["location"]["module"] and len(live["findings"]) == 1


def test_the_doctor_confirms_it_from_the_saved_capture(run, tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    for version in (1, 2, 3):
        model.load_state_dict(run.updates[version - 1]["after"])
        model.save_pretrained(tmp_path / f"v{version}")
    command = shlex.split(re.search(r"To look closer: tim (doctor .*)", run.log)[1])
    checkpoints = ["--model", tmp_path / "v3", "--earlier", tmp_path / "v1", tmp_path / "v2"]
    assert main([*command, "--json", *map(str, checkpoints)]) == 1
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["cause"], finding["side"]) == ("stale_weights", "engine")
    assert (finding["basis"], finding["setting"]) == ("proof", str(tmp_path / "v2"))


def test_the_run_s_record_has_verl_s_metrics_each_sync_and_the_incident(run):
    record = read_record(record_files(run.folder / "checkpoints"), [])
    logged = {
        "k3": "tim/k3",
        "reward": "critic/score/mean",
        "entropy": "actor/entropy",
        "length": "response_length/mean",
        "grad_norm": "actor/grad_norm",
    }
    for name, key in logged.items():
        assert list(record.series(name).values()) == pytest.approx(run.metric(key), rel=1e-5)
    assert {step: sync.verified for step, sync in record.syncs.items()} == {1: 1, 2: 1, 3: 1, 4: 0}
    assert record.settings.features == ["tis"]
    [incident] = record.incidents
    assert (incident.finding.cause, incident.first_step, incident.state) == ("stale_weights", 4, "open")
    assert len(list(run.folder.glob("checkpoints/anomalies/before-*"))) == 3


@pytest.mark.sweep
def test_three_lost_syncs_that_barely_raise_k3_are_every_tool_s_verdict(tmp_path, tiny_moe, capsys):
    overrides = "+tim=monitor", "++tim.capture.dir=captures", "++tim.diagnose.steps=4", "trainer.save_freq=3"
    broken = {"watchers": ["broken_sync"], "env": {"BROKEN_FROM": "2", "BROKEN_UNTIL": "4"}}
    run = train(tmp_path, tiny_moe, *overrides, f"{ACTOR}.optim.lr=2e-5", steps=7, **broken)
    assert max(run.metric("tim/k3")) < 0.002
    assert [finding["cause"] for finding in diagnoses(tmp_path / "captures")[0]["findings"]] == ["stale_weights"]
    for folder in ("captures", "checkpoints"):
        capsys.readouterr()
        assert main(["doctor", str(tmp_path / folder), "--json"]) == 1
        result = json.loads(capsys.readouterr().out)
        assert [finding["cause"] for finding in result["findings"]] == ["stale_weights"]
        assert [(found["first_step"], found["last_step"], found["state"]) for found in result["incidents"]] == [
            (3, 5, "passed")
        ]
    assert main(["calibrate", str(tmp_path / "captures")]) == 1
