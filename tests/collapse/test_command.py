import json
import shutil
from dataclasses import asdict

import pytest

from benchmarks.collapse.__main__ import main


@pytest.fixture
def command(setting, tmp_path):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(setting).items()]
    return [f"--out={tmp_path}", *options, "--seeds=0", "--jobs=1", "--no-confirm", "--no-pretrained"]


def test_a_stopped_experiment_goes_on_to_the_same_results(command, start, tmp_path, capsys):
    shutil.copytree(start, tmp_path / "models/moe.0")
    command += ["--only", "moe.reinforce.exact.*", "moe.reinforce.tis.*"]
    assert main(command) == 0
    assert "`tis` minus `exact`" in (tmp_path / "report.md").read_text() and len(list(tmp_path.glob("*.png"))) == 3
    kept, lost = (tmp_path / f"grid/moe.reinforce.{arm}.0.json" for arm in ("exact", "tis"))
    written, steps = kept.stat().st_mtime_ns, json.loads(lost.read_text())["steps"]

    lost.write_text('{"judged": [0.')
    assert main(command) == 2 and f"cannot read {lost}" in capsys.readouterr().err
    lost.unlink()
    assert main(command) == 0
    assert kept.stat().st_mtime_ns == written and json.loads(lost.read_text())["steps"] == steps
    assert main([*command, "--steps=4"]) == 2 and "holds runs with steps=2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option, message",
    [
        ("--only=moe.ppo.*", "matches no run"),
        ("--batch=20", "a multiple of 16"),
        ("--judge-every=0", "above 0"),
        ("--grpo-rate=nan", "above 0"),
        ("--jobs=0", "at least 1"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(command, tmp_path, capsys, option, message):
    assert main([*command, option]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
