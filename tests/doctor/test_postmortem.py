"""What `tim doctor` says of a log, and the commands that it gives."""

import re
import shlex
import subprocess

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from tests.doctor.browser import inspect
from tests.doctor.logs import K3, LED, console, console_text, history, order, renamed
from tim_plugin.cli import main
from tim_plugin.data.findings import Finding
from tim_plugin.data.record import IncidentState, RecordWriter, Sync
from tim_plugin.doctor.checkpoints import Checkpoints

NEVER = 999
DIFFERENCE = "training/rollout_probs_diff_mean"
INSPECTOR = """{
  order: [...page.body.children].slice(0, 4).map(child => child.id || child.tagName),
  foreign: all('script, img, link, [src], [href]').length,
  overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  panels: all('#timeline g').map(panel => panel.id),
  curve: all('#panel-reward .curve')[0].getBoundingClientRect(),
  turn: all('#timeline .turn')[0].getBoundingClientRect(),
  bands: all('rect.incident').map(band => [band.textContent, band.getBoundingClientRect()]),
  commands: all('pre').map(block => block.textContent),
}"""


def commands(result):
    return [command for step in result["next_steps"] for command in step["commands"]]


def three_decimals(path, steps):
    """As veRL printed its metrics before 0.5."""
    pairs = {step: [f"{name}:{value:.3f}" for name, value in row.items()] for step, row in steps.items()}
    path.write_text("".join(" - ".join([f"step:{step}", *row]) + "\n" for step, row in pairs.items()))
    return path


def with_guard(steps, faults=(), repairs=()):
    return {
        step: row | {"tim/guard/status": 2 * (step in faults), "tim/guard/repairs": int(step in repairs)}
        for step, row in renamed(steps, K3, "tim/k3").items()
    }


def test_the_summary_of_a_collapse(tmp_path, capsys):
    log = tmp_path / "log"
    log.write_text("local_global_step_folder: /runs/\x1b[2Ja/global_step_20\n" + console_text(history()))
    assert main(["doctor", str(log)]) == 1
    output = capsys.readouterr().out
    assert output.startswith("The reward turned at step 40. The mismatch led")
    assert "not proof" in output
    assert "+tim@tim=auto" in output
    assert "\x1b" not in output


def test_a_mismatch_that_followed_gets_no_correction(tim, tmp_path):
    result = tim("doctor", console(tmp_path / "log", history(rise=45)))[1]
    assert order(result) == {"turned_at": 40, "first_mover": "reward", "mismatch": "followed", "resume_from": 30}
    assert commands(result)[1:] == ["+tim@tim=monitor"]


@pytest.mark.parametrize(
    ("steps", "code", "healthy"),
    [
        (history(rise=NEVER, turn=NEVER), 0, True),
        (history(turn=NEVER), 1, False),
        (history(rise=60, turn=NEVER), 1, False),
        (history(rise=NEVER), 1, False),
        (renamed(history(turn=NEVER), K3, "other"), 0, None),
        (renamed(history(rise=NEVER), "critic/score/mean", "other"), 0, None),
        (history(last=20) | renamed(history(21, turn=NEVER), K3, "other"), 0, None),
    ],
    ids=["sound", "gap", "gap at the end", "turn", "no mismatch metric", "no reward", "mismatch in part"],
)
def test_only_what_was_checked_is_healthy(tim, tmp_path, steps, code, healthy):
    found, result = tim("doctor", console(tmp_path / "log", steps))
    assert (found, result["healthy"], result["findings"]) == (code, healthy, [])


def test_with_no_mismatch_metric_it_gives_a_probe_on_each_side_of_the_turn(tim, tmp_path):
    for step in (20, 30, 50, 60):
        (tmp_path / f"global_step_{step}" / "actor").mkdir(parents=True)
    (tmp_path / "global_step_35").mkdir()
    (tmp_path / "global_step_35" / "data.pt").touch()  # veRL has removed its weights
    result = tim("doctor", console(tmp_path / "log", renamed(history(), K3, "other")))[1]
    assert (result["timeline"]["reason"], result["timeline"]["resume_from"]) == ("not_logged", 30)
    assert commands(result)[-2:] == [f"tim probe {tmp_path}/global_step_{step}" for step in (30, 50)]


def test_three_decimals_show_a_large_rise_but_not_that_there_was_none(tim, tmp_path):
    flat = tim("doctor", three_decimals(tmp_path / "flat", history(rise=NEVER)))[1]
    assert (flat["timeline"]["mismatch"], flat["timeline"]["reason"]) == ("unknown", "few_digits")
    assert commands(flat)[-1] == "tim probe CHECKPOINTS/global_step_40"
    assert order(tim("doctor", three_decimals(tmp_path / "rise", history()))[1]) == LED


def test_a_metric_with_digits_goes_before_one_without(tim, tmp_path):
    steps = {step: row | {DIFFERENCE: 0.003} for step, row in history(rise=NEVER).items()}
    result = tim("doctor", three_decimals(tmp_path / "log", steps))[1]
    assert (result["log"]["mismatch"]["metric"], result["timeline"]["mismatch"]) == (DIFFERENCE, "unrelated")


def test_a_k3_of_exactly_zero_is_no_lack_of_digits(tim, tmp_path):
    steps = {step: row | {K3: 0.0} for step, row in history().items()}
    assert tim("doctor", console(tmp_path / "log", steps))[1]["timeline"]["mismatch"] == "unrelated"


@pytest.mark.parametrize(
    "steps",
    [
        renamed(history(), K3, f"actor/{K3}"),
        {step: row | {"training/off_policy/trajectory_staleness_worst/mean": 1.5} for step, row in history().items()},
    ],
    ids=["bypass", "asynchronous"],
)
def test_a_metric_that_holds_the_policy_s_own_updates_never_leads(tim, tmp_path, steps):
    assert tim("doctor", console(tmp_path / "log", steps))[1]["timeline"]["reason"] == "includes_updates"


def test_the_guard_s_metrics_give_its_incidents(tim, tmp_path):
    result = tim("doctor", console(tmp_path / "log", with_guard(history(rise=NEVER), range(33, 36), [12])))[1]
    incidents = [(found["first_step"], found["last_step"], found["state"]) for found in result["incidents"]]
    assert incidents == [(12, 12, "repaired"), (33, 35, "passed")]
    assert result["timeline"]["moves"] == {"mismatch": 33, "reward": 40}


def test_the_record_gives_the_same_timeline_as_the_log(tim, tmp_path):
    steps = history()
    writer = RecordWriter(tmp_path / "run")
    for step, row in steps.items():
        writer.add_step(step, {"k3": row[K3], "reward": row["critic/score/mean"], "entropy": row["actor/entropy"]})
    writer.wait()
    for step in range(10, 61, 10):
        (tmp_path / "run" / f"global_step_{step}").mkdir()
    expected = tim("doctor", console(tmp_path / "log", steps))[1]["timeline"]
    for source in (tmp_path / "run", writer.path):
        result = tim("doctor", source, "--html", tmp_path / "report.html")[1]
        assert result["timeline"] == expected
        assert not result["verdict"].startswith("Healthy")
    assert 'id="panel-mismatch"' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("resumed_at", "expected"), [(31, "unrelated"), (37, "led")])
def test_a_fault_whose_steps_were_trained_again_is_no_move(tim, tmp_path, resumed_at, expected):
    for steps in (history(last=38, rise=NEVER), history(resumed_at, rise=NEVER)):
        writer = RecordWriter(tmp_path)
        for step, row in steps.items():
            writer.add_step(step, {"k3": row[K3], "reward": row["critic/score/mean"]})
        if 1 in steps:
            writer.add(Sync(35, 34, 0, ["stale_weights"]))
            writer.add(IncidentState(0, 35, 35, "passed", Finding("stale_weights", "engine", 1, "", "", "proof")))
        writer.wait()
    assert tim("doctor", tmp_path)[1]["timeline"]["mismatch"] == expected


@pytest.mark.parametrize("name", ["plain", "a b,c=[d]", "it's $(echo x) `y`", 'q"\\"${oc.env:HOME}\\${x}', "é<b>"])
def test_a_folder_s_name_reaches_verl_as_it_is(tmp_path, name):
    checkpoints = Checkpoints([20], tmp_path / name)
    shell = f"printf '%s\\n' {checkpoints.resume_overrides(20)}"
    words = subprocess.run(["sh", "-c", shell], capture_output=True, text=True, check=True).stdout.splitlines()
    mode, path = OverridesParser.create().parse_overrides(words)
    assert mode.value() == "resume_path"
    assert OmegaConf.create({"path": path.value()}).path == str(tmp_path / name / "global_step_20")
    assert shlex.split(checkpoints.probe_commands(20)[0])[2] == str(tmp_path / name / "global_step_20")


@pytest.mark.parametrize(
    ("files", "backend"),
    [
        (["model_world_size_1_rank_0.pt"], None),
        (["model_world_size_1_rank_0.pt", "lora_train_meta.json"], "fsdp"),
        (["dist_ckpt/a.distcp", "huggingface/config.json"], "megatron"),
        (["model/dist_ckpt/a.distcp", "model/huggingface/model.safetensors"], None),
    ],
)
def test_a_checkpoint_that_the_probe_cannot_read_is_merged_first(tim, tmp_path, files, backend):
    for name in files:
        path = tmp_path / "saved" / "global_step_30" / "actor" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    log = console(tmp_path / "log", renamed(history(), K3, "other"))
    script = "\n".join(commands(tim("doctor", log, "--checkpoints", tmp_path / "saved")[1]))
    assert re.findall(r"verl.model_merger merge --backend (\w+)", script) == [backend] * bool(backend)


def test_options_that_a_log_cannot_serve_are_refused(tim, tmp_path):
    log = console(tmp_path / "run.log", history())
    assert "need a capture" in tim("doctor", log, "--step", 3)[1]
    assert "logs are not compared" in tim("doctor", log, log)[1]
    assert "would overwrite the log" in tim("doctor", tmp_path, "--html", log)[1]
    assert "holds a global_step_N" in tim("doctor", log, "--checkpoints", tmp_path)[1]


@pytest.mark.slow
def test_the_page_leads_with_the_picture_in_chromium(tim, tmp_path):
    folder = "/</pre><img src=x><script>1</script>{{7*7}}"
    log = tmp_path / "<img src=x>.log"
    steps = with_guard(history(), range(30, 36), [12])
    log.write_text(f"local_global_step_folder: {folder}/global_step_20\n{console_text(steps)}")
    result = tim("doctor", log, "--html", tmp_path / "report.html")[1]
    page = inspect(tmp_path / "report.html", INSPECTOR)

    def step_at(x):
        return 1 + 59 * (x - page["curve"]["left"]) / page["curve"]["width"]

    assert page["order"] == ["H1", "P", "timeline", "next"]
    assert (page["foreign"], page["overflow"]) == (0, False)
    assert page["panels"] == [f"panel-{name}" for name in ("reward", "mismatch", "entropy", "length", "grad_norm")]
    assert step_at(page["turn"]["left"]) == pytest.approx(40, abs=0.2)
    bands = {label: (step_at(box["left"]), step_at(box["right"])) for label, box in page["bands"]}
    assert bands["step 12: repaired"] == pytest.approx((11.5, 12.5), abs=0.2)
    assert bands["steps 30 to 35: fault"] == pytest.approx((29.5, 35.5), abs=0.2)
    assert page["commands"] == commands(result)
    assert folder in page["commands"][0]
