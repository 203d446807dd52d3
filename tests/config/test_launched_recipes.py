"""A recipe of one's own in a veRL launch, where Hydra reads it."""

import sys

import hydra
import pytest
import verl  # noqa: F401, which loads the plugin


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    def launch(text, *overrides):
        (tmp_path / "tim").mkdir()
        (tmp_path / "tim" / "mine.yaml").write_text(text)
        settings = ["actor_rollout_ref.rollout.name=vllm", f"hydra.run.dir={tmp_path}", "hydra/job_logging=none"]
        options = ["hydra/hydra_logging=none", "--config-dir", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", ["train", *overrides, *settings, *options])
        hydra.main("pkg://verl.trainer.config", "ppo_trainer", version_base=None)(lambda config: None)()
        return capsys.readouterr().err

    return launch


@pytest.mark.parametrize(
    ("text", "overrides", "warns"),
    [
        ("corrections:\n  tis:\n", ["+tim=mine"], True),
        ("corrections:\n  tis:\n", ["+tim=[tis,mine]"], False),
        ("defaults: [tis]", ["+tim=mine", "++tim.corrections.tis=null"], False),
    ],
)
def test_a_bare_key_warns_if_it_turned_nothing_off(launch, text, overrides, warns):
    assert ("tim/mine, corrections.tis has no value" in launch(text, *overrides)) == warns


def test_a_duplicate_key_stops_the_launch(launch, capsys):
    with pytest.raises(SystemExit):
        launch("guard: stop\nguard: warn", "+tim=mine")
    assert "duplicate key guard" in capsys.readouterr().err
