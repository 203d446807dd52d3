"""`monitor` and `auto` beside stock veRL, on rollouts that go wrong in another way at each step."""

import pytest
import torch

from tests.runs.agent_loops import SPOILT_STEPS
from tests.training import ROLLOUT, train

pytestmark = pytest.mark.slow
SETTINGS = (
    f"{ROLLOUT}.agent.default_agent_loop=spoilt",
    f"{ROLLOUT}.max_num_seqs=1",
    f"{ROLLOUT}.temperature=0.7",
    f"{ROLLOUT}.top_p=0.9",
)
STEPS = len(SPOILT_STEPS)


@pytest.fixture(scope="module")
def stock(tmp_path_factory, tiny_moe):
    without = {"watchers": ("spy", "stock_main"), "env": {"VERL_USE_EXTERNAL_PLUGINS": "none"}}
    return train(
        tmp_path_factory.mktemp("stock"), tiny_moe, *SETTINGS, steps=STEPS, main="tests.runs.stock_main", **without
    )


@pytest.fixture(scope="module")
def monitored(tmp_path_factory, tiny_moe):
    return train(tmp_path_factory.mktemp("monitor"), tiny_moe, "+tim=monitor", *SETTINGS, steps=STEPS)


def by_fault(run, name):
    return dict(zip(SPOILT_STEPS, run.metric(name), strict=True))


def test_each_update_under_monitor_is_stock_verls_bit_for_bit(stock, monitored):
    assert len(monitored.updates) == STEPS
    for ours, theirs in zip(monitored.updates, stock.updates, strict=True):
        torch.testing.assert_close(ours["after"], theirs["after"], rtol=0, atol=0)
    norms = by_fault(stock, "actor/grad_norm")
    assert norms.pop("a NaN reward") is None, "veRL skips that update, and logs a NaN as null"
    assert all(norm > 0 for norm in norms.values())


def test_monitor_counts_and_names_what_it_saw(monitored):
    assert by_fault(monitored, "tim/non_finite_ratio")["a NaN log-prob"] > 0
    assert not any(monitored.metric("tim/dropped_token_ratio"))
    fell_back = {fault for fault, share in by_fault(monitored, "tim/fallback_row_ratio").items() if share}
    assert fell_back == {"filler", "other tokens"}
    assert "advantages is NaN or infinite" in monitored.log
    assert "The trainer's tokens are not the engine's" in monitored.log
    assert "live diagnosis" not in monitored.log


def test_auto_trains_through_all_of_them_and_through_rows_without_routes(tmp_path, tiny_moe):
    last = {"SPY_ZERO_ROUTES_AT": str(STEPS)}
    run = train(tmp_path, tiny_moe, "+tim=auto", *SETTINGS, steps=STEPS + 1, env=last)
    faults = [*SPOILT_STEPS, "no routes"]
    norms = dict(zip(faults, run.metric("actor/grad_norm"), strict=True))
    assert norms.pop("a NaN reward") is None
    assert all(norm > 0 for norm in norms.values())
    shares = dict(zip(faults, run.metric("tim/fallback_row_ratio"), strict=True))
    assert {fault for fault, share in shares.items() if share} == {"filler", "other tokens", "no routes"}
    assert not any(run.metric("tim/dropped_token_ratio"))
    assert not any(run.metric("tim/errors"))
