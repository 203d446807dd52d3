import pytest

from tests.runs.expected import distance
from tests.training import REPEATABLE, train


@pytest.mark.slow
def test_installed_but_not_configured_the_update_is_stock_verls_bit_for_bit(tmp_path, tiny_moe):
    settings = (*REPEATABLE, "algorithm.rollout_correction.rollout_is=token")
    installed = train(tmp_path / "installed", tiny_moe, *settings)
    without = {"watchers": ("spy", "stock_main"), "env": {"VERL_USE_EXTERNAL_PLUGINS": "none"}}
    stock = train(tmp_path / "stock", tiny_moe, *settings, main="tests.runs.stock_main", **without)

    assert distance(installed.updates[-1], stock.updates[-1]["after"]) == 0
    assert installed.steps[2].keys() == stock.steps[2].keys()
    assert "same version on" not in installed.log
