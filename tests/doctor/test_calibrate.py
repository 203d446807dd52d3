import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from tests.doctor.records import noisy, save
from tim_plugin import TimConfig, correct
from tim_plugin.cli import main

RECORDS = noisy(300, 60, noise=0.12, ragged=True)


def padded(key):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(record[key][3:]) for record in RECORDS], True)


def trained(corrections):
    config = TimConfig.model_validate({"corrections": corrections, "guard": "none"})
    sides = {"rollout_log_probs": padded("rollout_log_probs"), "old_log_probs": padded("trainer_log_probs")}
    return correct(config, mask=padded("mask"), **sides)


@pytest.mark.parametrize("budget", ["0", "0.02", "10%"])
def test_the_overrides_use_the_budget_and_keep_within_it(tim, tmp_path, budget):
    code, result = tim("calibrate", save(tmp_path / "capture", RECORDS), "--budget", budget)
    block = OmegaConf.from_dotlist([each.removeprefix("++") for each in result["overrides"]]).tim.corrections
    metrics = trained(OmegaConf.to_container(block)).metrics
    dropped = max(metrics["tim/dropped_token_ratio"], metrics["tim/rejected_sequence_ratio"])
    assert code == 0 and result["budget"] - 0.011 <= dropped <= result["budget"]
    assert metrics["tim/is_clip_ratio"] <= result["budget"] / 10
    assert [clip["upper"] for clip in result["clips"]] == [1.25, 1.5, 2, 3, 5, 10]
    assert result["clip"] == next(clip for clip in result["clips"] if clip["clipped"] <= result["budget"] / 10)


def test_each_candidate_s_figures_are_those_that_training_would_see(tim, tmp_path):
    result = tim("calibrate", save(tmp_path / "capture", RECORDS))[1]
    lengths = padded("mask").sum(1).double()
    for clip in result["clips"]:
        metrics = trained({"tis": {"upper": clip["upper"]}}).metrics
        assert [clip["clipped"], clip["ess"]] == pytest.approx([metrics["tim/is_clip_ratio"], metrics["tim/ess"]], 1e-5)
    assert len(result["rejections"]) == 6
    for each in result["rejections"]:
        outcome = trained(
            {"tis": {"upper": result["clip"]["upper"]}, "sequence_rejection": {"threshold": each["threshold"]}}
        )
        mean_length = np.average(lengths, weights=outcome.weights.sum(1) / lengths)
        expected = [
            outcome.metrics[f"tim/{name}"] for name in ("rejected_sequence_ratio", "dropped_token_ratio", "ess")
        ]
        assert [each["sequences"], each["tokens"], each["ess"]] == pytest.approx(expected, 1e-5)
        assert each["length_bias"] == pytest.approx(mean_length / lengths.mean().item() - 1, abs=1e-6)


def test_a_mismatch_that_grows_with_length_shows_as_a_bias_to_short_answers(tim, tmp_path):
    result = tim("calibrate", save(tmp_path / "capture", noisy(90, 10, 0.01) + noisy(10, 100, 0.05)), "--budget", 0.6)[
        1
    ]
    assert result["rejection"]["length_bias"] < -0.4


@pytest.mark.parametrize("early_noise, noted", [(0.05, False), (0.12, True)])
def test_a_threshold_that_would_empty_one_step_is_noted(tim, tmp_path, early_noise, noted):
    later = [each | {"step": 2 + index // 16} for index, each in enumerate(noisy(400, 60, 0.05))]
    records = noisy(16, 60, early_noise, step=1) + later
    notes = tim("calibrate", save(tmp_path / "capture", records))[1]["notes"]
    assert any("would reject 100% of step 1" in note for note in notes) == noted
    assert any("from step to step" in note for note in notes) == noted


def test_no_correction_is_proposed_for_a_bug(tmp_path, capsys):
    records = [each | {"rollout_log_probs": each["rollout_log_probs"][:15] + [0] * 12} for each in noisy()]
    command = ["calibrate", str(save(tmp_path / "capture", records))]
    assert main(command) == 1
    output = capsys.readouterr().out
    assert "would hide filler_log_probs" in output and "++tim" not in output
    assert main([*command, "--force"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("++tim.corrections.tis.upper=")


def test_unusable_input_is_refused(tim, tmp_path):
    assert "budget is 5" in tim("calibrate", save(tmp_path / "capture", noisy()), "--budget", 5)[1]
    assert (
        "trainer_log_probs is missing" in tim("calibrate", save(tmp_path / "capture", noisy(trainer_log_probs=None)))[1]
    )
