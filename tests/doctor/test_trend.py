"""k3 against the run's own baseline, and the order of events in a run that turned."""

import numpy as np
import pytest

from tim_plugin.doctor.kl_stats import KLStats
from tim_plugin.doctor.trend import StepKL, Trend


def rises(k3s, seed=0, tokens=2000, uncertainties=None, degrees=5):
    """Each step's d has heavy tails, as rounding gives."""
    rng = np.random.default_rng(seed)
    trend = Trend()
    for step, k3 in enumerate(k3s, 1):
        d = rng.standard_t(degrees, tokens) * np.sqrt(2 * k3 * (degrees - 2) / degrees)
        trend.add(step, StepKL(KLStats.of(np.expm1(d) - d), 0.3 if uncertainties is None else uncertainties[step - 1]))
    return list(trend.rises)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("last", "spacing"), [(0.013, np.geomspace), (0.013, np.linspace), (0.0048, np.geomspace)])
def test_a_creep_is_reported_once_soon_after_it_has_quadrupled(seed, last, spacing):
    k3s = spacing(0.0006, last, 200)
    [rise] = rises(k3s, seed)
    quadrupled = int(np.searchsorted(k3s, 4 * k3s[:10].mean())) + 1
    assert rise.kind == "creep"
    assert quadrupled - 10 <= rise.step <= quadrupled + 15
    assert rise.last_step == 200


@pytest.mark.parametrize("seed", range(20))
def test_a_k3_that_wanders_by_half_as_the_run_learns_does_not_rise(seed):
    rng = np.random.default_rng(seed)
    k3s = 0.0008 * 1.6 ** np.sin(np.arange(300) / 30 + seed) * rng.lognormal(0, 0.1, 300)
    assert rises(k3s, seed, tokens=int(rng.choice([200, 2000, 20000]))) == []


def test_a_k3_that_follows_the_policy_s_uncertainty_does_not_rise():
    uncertainties = np.concatenate([np.geomspace(0.05, 0.4, 50), [0.05] * 10, [0.4] * 10])
    assert rises(uncertainties * 0.01, uncertainties=uncertainties) == []
    assert {rise.kind for rise in rises(uncertainties * 0.01)} == {"creep", "jump"}


def test_a_few_flipped_experts_are_no_jump():
    trend = Trend()
    for step in range(1, 10):
        k3 = np.full(1000, 5e-4)
        k3[:4] += 0.5 * (step == 9)
        trend.add(step, StepKL(KLStats.of(k3), 0.3))
    assert not trend.rises


@pytest.mark.parametrize(("tokens", "count"), [(90, 0), (900, 1)])
def test_a_small_batch_may_share_one_flipped_expert(tokens, count):
    assert len(rises([6e-5] * 11 + [1.3e-3, 6e-5], tokens=tokens)) == count


def test_a_jump_that_lasts_is_no_creep_besides():
    assert [(rise.kind, rise.step, rise.last_step) for rise in rises([5e-4] * 20 + [5e-3] * 30)] == [("jump", 21, 50)]
