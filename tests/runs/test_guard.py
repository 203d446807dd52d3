"""A real run under `guard: stop`, whose sync is lost once after step 1, and breaks for good after step 3."""

import json
import re
import shlex

import pytest
import torch

from tests.launcher import ROOT
from tests.training import ACTOR, diagnoses, train
from tim_plugin.cli import main
from tim_plugin.data.record import read_record, record_files
from tim_plugin.errors import StoppedError

pytestmark = pytest.mark.slow
LAUNCH = "+tim=tis", "++tim.guard=stop", f"{ACTOR}.optim.lr=5e-3"
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
CHANGES = [(2, "open"), (2, "repaired"), (4, "open")]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_moe):
    folder = tmp_path_factory.mktemp("guard")
    return train(
        folder,
        tiny_moe,
        *LAUNCH,
        f"++tim.on_incident={ROOT / 'tests/runs/incident_hook.py'}:note",
        "trainer.logger=[console,file,tensorboard,wandb]",
        "trainer.save_freq=2",
        "trainer.max_actor_ckpt_to_keep=1",
        steps=6,
        watchers=("spy", "broken_sync"),
        env={"LOST_SYNCS": "1", "BROKEN_FROM": "3", "TENSORBOARD_DIR": str(folder / "board"), **OFFLINE},
        fails=StoppedError.exit_code,
    )


def test_the_steps_before_the_break_are_verified_and_quiet(run):
    assert "guard: stop; checks each batch, and each weight sync" in run.log
    for name, expected in {"anomalies": [0] * 3, "sync_verified_ratio": [1] * 3, "repairs": [0, 1, 0]}.items():
        assert [run.steps[step][f"tim/guard/{name}"] for step in (1, 2, 3)] == expected


def test_the_guard_says_so_at_the_sync_and_stops_before_the_next_update(run):
    assert re.search(r"the repair failed.*sync of version 3, engine 0 still holds version 2 of", run.log)
    assert "has stopped the run. Step 4: the guard found an anomaly. Likely cause: stale_weights." in run.log
    assert [update["step"] for update in run.updates] == [1, 2, 3]
    assert run.metric("tim/guard/status") == [0, 0, 0, 2]
    assert "tim | verdict: Mismatch. Likeliest cause: stale_weights." in run.log


def resume_overrides(run):
    return shlex.split(re.search(r"resume with (.*)", run.log)[1])


def test_it_saves_the_last_sound_weights_deletes_none_and_names_them(run):
    folder = run.folder / "checkpoints"
    assert read_record(record_files(folder), []).checkpoints == {2: True, 3: True}
    assert (folder / "global_step_2" / "actor").is_dir()
    assert resume_overrides(run) == [
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={folder / 'global_step_3'}",
    ]
    [saved] = (folder / "global_step_3" / "actor").glob("model_world_size_1_rank_0.pt")
    weights = torch.load(saved, weights_only=False)
    assert torch.equal(weights["lm_head.weight"].to_local(), run.updates[-1]["after"]["lm_head.weight"])


@pytest.mark.sweep
def test_a_resume_draws_the_prompts_of_the_batch_that_was_not_trained(run, tmp_path, tiny_moe):
    def prompts(update):
        return sorted(row["prompts"].tolist() for row in update["rows"])

    for name in ("resumed", "unbroken"):
        (tmp_path / name).mkdir()
    resumed = train(tmp_path / "resumed", tiny_moe, *LAUNCH, *resume_overrides(run), steps=6)
    unbroken = train(tmp_path / "unbroken", tiny_moe, *LAUNCH, steps=6)
    assert list(resumed.steps) == [4, 5, 6]
    assert [*map(prompts, resumed.updates)] == [*map(prompts, unbroken.updates[3:])]
    torch.testing.assert_close(resumed.updates[0]["before"], run.updates[-1]["after"], rtol=0, atol=0)


def test_the_user_s_function_hears_of_each_change_and_its_failures_reach_no_one(run):
    heard = map(json.loads, (run.folder / "incidents.jsonl").read_text().splitlines())
    assert [(incident["first_step"], incident["state"]) for incident in heard] == CHANGES
    assert "tim.on_incident failed with SystemExit: the pager is down" in run.log


def test_each_change_is_text_in_tensorboard(run):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    [file] = (run.folder / "board").iterdir()
    values = [(event.step, value) for event in EventFileLoader(str(file)).Load() for value in event.summary.value]
    texts = [(step, value) for step, value in values if value.tag.startswith("tim/guard/incident/")]
    assert [(step, value.tag.split("/")[3]) for step, value in texts] == CHANGES
    assert all(b"stale_weights" in value.tensor.string_val[0] for _, value in texts)


def test_each_change_is_an_alert_in_wandb(run):
    [file] = run.folder.glob("wandb/offline-run-*/*.wandb")
    titles = re.findall(rb"tim-plugin: stale_weights \((\w+)\)", file.read_bytes())
    assert [title.decode() for title in titles] == [state for _, state in CHANGES]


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
        assert list(record.series(name).values()) == pytest.approx(
            [run.steps[step][key] for step in (1, 2, 3)], rel=1e-5
        )
    assert {step: sync.verified for step, sync in record.syncs.items()} == {1: 1, 2: 1, 3: 1, 4: 0}
    assert record.settings.features == ["tis"]
    found = [(incident.finding.cause, incident.first_step, incident.state) for incident in record.incidents]
    assert found == [("stale_weights", 2, "repaired"), ("stale_weights", 4, "open")]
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
