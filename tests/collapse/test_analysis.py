import math
import re

import pytest

from benchmarks.collapse import analysis, tables
from benchmarks.collapse.grid import Run, Setting


def result(*judged):
    return {"judged": list(judged)}


@pytest.mark.parametrize("size, t", [(2, 12.706), (3, 4.303), (6, 2.571), (31, 2.042)])
def test_intervals_use_the_tabulated_t(size, t):
    deviation = math.sqrt(size * (size + 1) / 12)  # of 1, 2, ... size
    assert analysis.estimate(range(1, size + 1)) == pytest.approx(
        ((size + 1) / 2, t * deviation / size**0.5, size), 3e-4
    )


def test_differences_pair_runs_by_model_and_seed():
    results = {
        Run("moe", "grpo", "exact", 1): result(0, 0, 0.9, 0.7),
        Run("moe", "grpo", "exact", 2): result(0, 0, 0.4, 0.4),
        Run("moe", "grpo", "tis", 2): result(0, 1, 0.3, 0.3),
        Run("moe", "grpo", "tis", 1): result(0, 1, 0.5, 0.5),
        Run("dense", "grpo", "tis", 1): result(0, 1, 1, 1),
    }
    assert analysis.differences(results, "tis", "exact") == pytest.approx([-0.1, -0.3])
    assert "| `tis` minus `exact` | -0.20 ± 1.27 |" in re.sub(" +", " ", tables.contrasts(results))


def test_the_best_correction_is_the_one_confirmed():
    finals = {"exact": 1, "uncorrected": 0.2, "tis": 0.6, "moe": 0.7, "verl-tis-rejection": 0.9, "uncorrected-bf16": 1}
    results = {Run("moe", "grpo", arm, 1): result(0, score) for arm, score in finals.items()}
    assert [run.arm for run in analysis.to_confirm(results)] == ["exact", "uncorrected", "moe"]


def test_a_dip_that_heals_is_no_damage():
    exact = result(0.5, 0.6, 0.7, 0.8, 0.8)
    assert analysis.onset(result(0.5, 0.3, 0.7, 0.8, 0.8), exact, Setting()) is None
    assert analysis.onset(result(0.5, 0.6, 0.5, 0.4, 0.4), exact, Setting()) == 40


def test_an_alarm_needs_a_shift_beyond_the_noise():
    noise = [0.1, -0.1] * 15
    assert analysis.alarm(noise * 2) is None and analysis.alarm([0.0] * 60) is None
    # The limit is 4 x 0.105 x 0.447 = 0.19, which two steps of ten at 1 pass.
    rising = noise + [1 + value for value in noise]
    assert analysis.alarm(rising) == 32 and analysis.alarm(rising, only_falls=True) is None
    assert analysis.alarm([-value for value in rising], only_falls=True) == 32


def test_the_alarm_table_tells_early_late_and_false_alarms_apart():
    def run(judged, level, moves_at):
        series = [level + 0.01 * (-1) ** step + (step >= moves_at) for step in range(80)]
        return {"judged": judged, "steps": [dict.fromkeys(tables._WATCHED, value) for value in series]}

    results = {Run("moe", "grpo", "exact", seed): run([0.8] * 5, 0, 80) for seed in (1, 2)} | {
        Run("moe", "grpo", "uncorrected", 1): run([0.8, 0.8, 0.8, 0.2, 0.2], 2, 29),
        Run("moe", "grpo", "uncorrected", 2): run([0.8, 0.2, 0.2, 0.2, 0.2], 4, 49),
        Run("moe", "grpo", "tis", 1): run([0.8] * 5, 7, 29),
        Run("moe", "grpo", "tis", 2): run([0.8] * 5, 7, 80),
    }
    table = re.sub(" +", " ", tables.alarms(results, Setting()))
    assert "| `tim/k3` | 2 | 40 | 1 | 1 | 3 | 7 |" in table and table.endswith("20, 60.")
    assert "| `critic/score/mean` | 0 | | 0 | 0 | 3 | 7 |" in table  # a rising reward is no alarm
