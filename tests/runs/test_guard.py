"""A real run whose weight sync breaks after step 3."""

import json
import re
import shlex

import pytest

from tests.training import ACTOR, diagnoses, train
from tim_plugin.cli import main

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
    assert f"those of {tmp_path / 'v2'}" in finding["evidence"]
