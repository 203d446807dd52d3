import os
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from examples.calculator import train as calculator
from tests.adapters.verl.configs import composed
from tim_plugin.cli import demo, env, main
from tim_plugin.cli.recipes import recipe_texts


def test_recipes_lists_each_with_what_it_sets(capsys):
    assert main(["recipes"]) == 0
    output = capsys.readouterr().out
    assert {line.split()[0] for line in output.splitlines() if line[:1].islower()} == set(recipe_texts())
    assert "corrections.tis: {level: token, action: mask, lower: 0.5, upper: 5.0}" in output
    assert output.index("\nauto ") < output.index("Published variants") < output.index("\nicepop ")


def test_one_recipe_prints_as_yaml(capsys):
    assert main(["recipes", "bypass"]) == 0
    assert OmegaConf.create(capsys.readouterr().out) == {"bypass": True}
    assert main(["recipes", "icepopp"]) == 2
    assert "Did you mean 'icepop'" in capsys.readouterr().err


def test_env_reports_what_works_and_why_not(capsys, monkeypatch):
    assert main(["env"]) == 0
    assert "+tim@tim=RECIPE in veRL  yes" in capsys.readouterr().out
    monkeypatch.setenv("VERL_USE_EXTERNAL_PLUGINS", "other")
    main(["env"])
    assert "no: VERL_USE_EXTERNAL_PLUGINS=other" in capsys.readouterr().out
    monkeypatch.setattr(env, "installed", {"verl": "0.7.0"}.get)
    main(["env"])
    assert "no: veRL is 0.7.0" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_wait_for_torch(flag):
    code = "import sys; sys.modules['torch'] = None; from tim_plugin.cli import main; main()"
    assert "tim" in subprocess.check_output([sys.executable, "-c", code, flag], text=True)


def test_the_demo_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "is not empty" in capsys.readouterr().err
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_the_demo_names_a_model_that_it_cannot_load(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    assert main(["demo", "--out", str(tmp_path / "out"), "--model", str(tmp_path / "empty")]) == 2
    assert f"cannot prepare {tmp_path / 'empty'}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a b", "it's", "x,y=[z]", "${oc.env:HOME}", "données"])
def test_any_folder_name_reaches_verl_as_it_is(name):
    path = Path("/data", name, "model")
    config = composed(*demo.as_overrides({"actor_rollout_ref.model.path": path}))
    assert config.actor_rollout_ref.model.path == str(path)


@pytest.mark.parametrize("text", ["grpo", "/data/run-1/a_b.c", "true", "Null", "inf", "NaN", "1e3", "007", "-", ""])
def test_text_stays_text(text):
    assert composed(*demo.as_overrides({"trainer.experiment_name": text})).trainer.experiment_name == text


def test_the_launch_script_is_readable_and_takes_further_overrides(tmp_path):
    overrides = demo.as_overrides({"a.path": Path("/data/model"), "b": "it's $HOME", "c": ["x", "y"]})
    script = demo.launch_script(["printf", "%s\\n", "first", *overrides])
    assert "\n    a.path=/data/model \\\n" in script
    (tmp_path / "command.sh").write_text(script)
    printed = subprocess.check_output(["sh", tmp_path / "command.sh", "d=1 2"], text=True)
    assert printed.splitlines() == ["first", *overrides, "d=1 2"]


def test_the_calculator_example_shows_why_verl_failed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calculator.model, "write_model", lambda folder: None)
    monkeypatch.setattr(demo, "verl_command", lambda *_: ["sh", "-c", "echo out of memory; exit 3"])
    assert calculator.main(tmp_path / "new") == 2
    assert "veRL exited with code 3" in (error := capsys.readouterr().err) and "out of memory" in error


def test_the_calculator_example_does_not_replay_an_earlier_runs_metrics(tmp_path, monkeypatch, capsys):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "data": {"tim/seconds": 0}}\n')
    monkeypatch.setattr(calculator.model, "write_model", lambda folder: None)
    monkeypatch.setattr(demo, "verl_command", lambda *_: ["true"])
    assert calculator.main(tmp_path) == 0
    assert "reward" not in capsys.readouterr().out.replace(str(tmp_path), "")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_stops_early_is_no_error_of_ours(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command, variables = [Path(sys.executable).with_name("tim"), "recipes"], {"PYTHONUNBUFFERED": unbuffered}
    with open(writer, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=os.environ | variables, check=False)
    assert (ended.returncode, ended.stderr) == (141, b"")
