import math

import pytest
import torch

from tim_plugin import TimConfig, correct, register_correction

ROLLOUT = torch.tensor([[-1.0, -2.0, -3.0], [-1.0, -2.0, -3.0]])
MASK = torch.tensor([[1, 1, 1], [1, 0, 0]])


def test_a_batch_one_token_wide_has_the_metrics_of_the_same_tokens_in_a_row():
    rollout = torch.tensor([[-1.0], [-2.0], [-3.0]], dtype=torch.float64)
    old, config = rollout + torch.tensor([[0.001], [-0.001], [0.001]]), TimConfig(corrections={"tis": {}})
    column, row = (
        correct(config, rollout_log_probs=r, old_log_probs=o, mask=torch.ones_like(r)).metrics
        for r, o in ((rollout, old), (rollout.T, old.T))
    )
    assert column["tim/abs_diff_mean"] == pytest.approx(0.001) and column == pytest.approx(row)


def logged(name, values):
    @register_correction("logs")
    def logs(batch):
        batch.log_mean(name, torch.tensor(values))
        return batch.float_mask

    config = TimConfig(corrections={"logs": {}})
    return correct(config, rollout_log_probs=ROLLOUT, old_log_probs=ROLLOUT + 0.01, mask=MASK).metrics


@pytest.mark.usefixtures("clean_registries")
@pytest.mark.parametrize(
    ("name", "values", "mean"),
    [
        ("ratio_max", [[1, 2, 3], [6, 9, 9]], 3),
        ("outside", [[1, 2, 3], [6, math.nan, math.inf]], 3),
        ("inside", [[1, math.nan, -math.inf], [6, 0, 0]], 3.5),
        ("by_row", [[math.nan], [4]], 4),
        ("nothing", [[math.nan], [math.nan]], 0),
    ],
)
def test_a_logged_mean_is_over_the_finite_values_in_the_mask(name, values, mean):
    assert logged(name, values)[f"tim/{name}"] == mean


@pytest.mark.usefixtures("clean_registries")
def test_a_logged_mean_replaces_no_metric_of_ours():
    ours = logged("mine", [[7], [7]])
    for name in ("k3", "ess", "abs_diff_max", "k3_on_policy", "seconds", "guard/anomalies"):
        metrics = logged(name, [[7], [7]])
        assert metrics[f"tim/custom/{name}"] == 7 and metrics.get(f"tim/{name}") == ours.get(f"tim/{name}")
