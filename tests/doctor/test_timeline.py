"""The order of events, on made-up curves."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tim_plugin.data.findings import Finding, Incident
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.curves import Curve, Curves, Mismatch
from tim_plugin.doctor.evidence.timeline import find_timeline

LOST_SYNC = Finding("stale_weights", "engine", 1, "", "", "proof")
NEVER = 10**6


def curve(before, after=1, step=NEVER, ramp=1, steps=200, noise=0.03, seed=0):
    """It changes by one factor at each of `ramp` steps, from `step` on."""
    numbers = np.arange(1, steps + 1)
    progress = ((numbers - step + 1) / ramp).clip(0, 1)
    rng = np.random.default_rng([seed, step, int(before * 1e6)])
    return Curve(numbers, before * (after / before) ** progress * rng.lognormal(0, noise, steps))


def timeline(reward, k3=None, incidents=(), checkpoints=None, **others):
    mismatch = Mismatch("k3", k3) if isinstance(k3, Curve) else k3
    return find_timeline(Curves(reward, mismatch=mismatch, **others), incidents, checkpoints or Checkpoints())


def crash(step=120, **options):
    return curve(0.6, 0.02, step, **options)


def with_value(source, value, first, last=None):
    is_changed = (source.steps >= first) & (source.steps <= (last or first))
    return Curve(source.steps, np.where(is_changed, value, source.values))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("k3_step", "first_mover", "order"),
    [(6, "reward", "followed"), (4, "mismatch", "led"), (5, "reward", "unknown"), (99, "reward", "unrelated")],
)
def test_one_step_decides_the_order_in_a_short_run(seed, k3_step, first_mover, order):
    k3 = curve(5e-4, 2e-2, k3_step, steps=12)
    length = curve(20, 1, 5, steps=12)
    found = timeline(crash(5, steps=12, seed=seed), k3, checkpoints=Checkpoints([2, 4, 6]), length=length)
    assert (found.turned_at, found.first_mover) == (5, first_mover)
    assert (found.mismatch, found.resume_from) == (order, 2)


def test_a_slow_creep_leads_and_is_dated_from_its_start():
    found = timeline(crash(170, ramp=20), curve(4e-4, 0.1, 50, ramp=130, noise=0.1))
    assert found.mismatch == "led"
    assert 45 <= found.moves["mismatch"] <= 60
    assert 168 <= found.turned_at <= 172


def test_a_sync_that_never_worked_leads_from_the_second_step():
    found = timeline(crash(30), curve(5e-4, 0.05, 2))
    assert found.moves == {"mismatch": 2, "reward": 30}


@pytest.mark.parametrize("seed", range(10))
def test_a_quiet_mismatch_does_not_lead_a_noisy_reward_that_falls_with_it(seed):
    reward = curve(0.6, 0.1, 100, ramp=60, noise=0.1, seed=seed)
    assert timeline(reward, curve(5e-4, 2e-2, 100, ramp=60, seed=seed)).mismatch in ("unknown", "followed")


@pytest.mark.parametrize("seed", range(20))
def test_a_mismatch_that_only_scatters_never_leads(seed):
    assert timeline(crash(seed=seed), curve(8e-4, noise=0.7, seed=seed)).mismatch == "unrelated"


@pytest.mark.parametrize(
    ("k3", "reason"),
    [
        (curve(1e-6, 3e-4, 100), "no_rise"),
        (curve(4e-4, 2e-3, 20), "no_rise"),
        (with_value(curve(4e-4), 3e-3, 100, 104), "no_rise"),
        (with_value(curve(4e-4), math.inf, 115), "no_rise"),
        (with_value(curve(4e-4), 0.5, 115), "rose_first"),
        (with_value(with_value(curve(4e-4), 0.5, 115), 0.4, 40), "no_rise"),
        (curve(0.03), "large_throughout"),
        (curve(0.03, 0.5, 130), "large_throughout"),
        (curve(4e-4)[:110], "not_covered"),
        (curve(4e-4, 0.1, 150)[130:], "not_covered"),
        (curve(4e-4, 0.1, 116)[::25], "same_time"),
        (Mismatch("k3", curve(4e-4, 0.1, 100), includes_updates=True), "includes_updates"),
        (Mismatch("k3", with_value(curve(1), 0, 1, 200), resolution=0.001), "few_digits"),
        (None, "not_logged"),
    ],
    ids=range(14),
)
def test_what_does_and_does_not_count_as_leading(k3, reason):
    assert timeline(crash(), k3).reason == reason


def test_a_large_gap_leads_a_reward_that_never_held():
    found = timeline(curve(0.6, 0.2, 5, ramp=150), curve(0.03), checkpoints=Checkpoints([2, 50]))
    assert (found.mismatch, found.reason, found.resume_from) == ("led", "large_from_start", None)


def test_a_gap_that_grows_with_the_entropy_does_not_lead():
    found = timeline(crash(), curve(5e-4, 3e-3, 110), entropy=curve(0.3, 2, 110))
    assert (found.first_mover, found.mismatch) == ("entropy", "unknown")
    assert timeline(crash(), curve(5e-4, 0.1, 110), entropy=curve(0.3, 2, 110)).mismatch == "led"


def test_a_spike_of_the_gradient_moves_first_and_spoils_its_own_step():
    grad_norm = with_value(with_value(curve(0.2), 0, 30, 60), 50, 110)
    found = timeline(crash(), curve(5e-4, 0.1, 115), checkpoints=Checkpoints([108, 109, 110]), grad_norm=grad_norm)
    assert found.moves == {"grad_norm": 110, "mismatch": 115, "reward": 120}
    assert (found.reason, found.resume_from) == ("others_first", 109)


def test_entropy_and_length_that_drift_all_along_have_not_moved():
    drifting = {"entropy": curve(1, 0.01, 1, ramp=200), "length": curve(200, 8000, 1, ramp=200)}
    assert list(timeline(crash(), curve(5e-4, 0.1, 110), **drifting).moves) == ["mismatch", "reward"]


def test_a_gradient_that_stays_non_finite_is_a_turn():
    found = timeline(curve(0.6), curve(5e-4, 0.1, 140), grad_norm=with_value(curve(0.2), math.inf, 150, 200))
    assert (found.turned_at, found.turned_by, found.mismatch) == (150, "grad_norm", "led")
    assert timeline(curve(0.6), grad_norm=with_value(curve(0.2), math.inf, 200)).turned_at is None


@pytest.mark.parametrize(
    ("incident", "order"),
    [
        (Incident(LOST_SYNC, 110, 200), "led"),
        (Incident(LOST_SYNC, 110, 110, "repaired"), "unrelated"),
        (Incident(LOST_SYNC, 10, 12, "passed"), "unrelated"),
        (Incident(replace(LOST_SYNC, severity="suspicion"), 110, 200), "unrelated"),
        (Incident(LOST_SYNC, 130, 200), "followed"),
    ],
    ids=range(5),
)
def test_only_a_fault_that_spoilt_a_batch_is_a_move_of_the_mismatch(incident, order):
    assert timeline(crash(), curve(5e-4), [incident]).mismatch == order


@pytest.mark.parametrize(
    ("soundness", "resume_from"),
    [({}, 100), ({100: False}, 50), ({20: True}, 20), ({20: False, 50: False, 100: False}, None), ({150: True}, 100)],
)
def test_a_sound_checkpoint_is_preferred_and_an_unsound_one_never_named(soundness, resume_from):
    checkpoints = Checkpoints([20, 50, 100, 150], soundness=soundness)
    assert timeline(crash(), checkpoints=checkpoints).resume_from == resume_from


@pytest.mark.parametrize(("state", "resume_from"), [("open", 50), ("passed", None), ("repaired", None)])
def test_with_no_turn_only_an_open_fault_calls_for_a_resume(state, resume_from):
    found = timeline(curve(0.6), None, [Incident(LOST_SYNC, 100, 200, state)], Checkpoints([50, 100]))
    assert (found.turned_at, found.resume_from) == (None, resume_from)


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_run_that_learns_or_recovers_has_not_turned(seed):
    reward = np.linspace(0.2, 0.7, 100) + np.random.default_rng(seed).normal(0, 0.05, 100)
    reward[40:50] = 0
    assert timeline(Curve(np.arange(1, 101), reward)).turned_at is None


@pytest.mark.parametrize("length", range(9))
def test_any_curve_may_be_very_short(length):
    short = curve(0.001, 0.1, 3)[:length]
    assert timeline(crash(6, steps=10), short, entropy=short, length=short, grad_norm=short).turned_at == 6
    assert (timeline(crash(3)[:length]).turned_at == 3) == (length > 3)
