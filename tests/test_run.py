import json
import math
import re
import tempfile
from unittest.mock import ANY

import pytest
import torch

from tim_plugin import TimError
from tim_plugin.config import parse_config
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.run_info import RunInfo
from tim_plugin.run import EMPTY_STEP_LIMIT, Run

REJECT_ALL = {"corrections": {"sequence_rejection": {"threshold": 0}}, "denominator": "kept"}


def rollouts(**changes):
    """A row resumed under the trainer's version 5, a stale row, and padding."""
    rollout = torch.tensor([[-1.0, -1.0, -1.0], [-2.0, -2.0, 0.0], [0.0, 0.0, 0.0]])
    fields = {
        "ids": ["resumed", "stale", "padding"],
        "token_ids": [torch.tensor([7, 8, 1, 2, 3]), torch.tensor([7, 4, 5]), torch.tensor([0, 0])],
        "prompt_lengths": [2, 1, 1],
        "mask": torch.tensor([[1, 1, 1], [1, 1, 0], [0, 0, 0]]),
        "rollout_log_probs": rollout,
        "old_log_probs": rollout - torch.tensor([0.5, 0.5, 0.125]),
        "advantages": torch.tensor([[1.0] * 3, [-1.0, -1.0, 0.0], [0.0] * 3]),
        "audits": [Audit(None, [(2, 4, 3), (4, 5, 5)]), Audit(None, [(1, 3, 4)]), Audit("copied from row 0", [])],
        "trainer_version": 5,
    }
    return Rollouts(**fields | changes)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("run"))


def start(block, **facts):
    return Run(parse_config(block), RunInfo(0.7, **facts), "tokens", tempfile.mkdtemp())


def step(run, batch, number=6):
    run.before_update(batch, number)
    return run.end_step()


def test_weight_versions_give_the_partial_and_on_policy_metrics():
    metrics = step(start({}), rollouts())
    assert (metrics["tim/partial_ratio"], metrics["tim/partial_span_max"]) == (0.5, 2)
    assert metrics["tim/on_policy_token_ratio"] == 1 / 5
    assert metrics["tim/k3_on_policy"] == pytest.approx(math.expm1(-0.125) + 0.125, rel=1e-5)
    assert "tim/k3_on_policy" not in step(start({}), rollouts(trainer_version=9))


ALTERED = [Audit(None, []), Audit("turn 1: at index 2 ...", []), None]
TIS = {"corrections": {"tis": {}}}
AUTO = TIS | {"fp32_lm_head": True, "routing_replay": True, "implied": ["tis", "fp32_lm_head", "routing_replay"]}
LENIENT = pytest.mark.parametrize("block", [{}, {"guard": "none"}, AUTO], ids=["monitor", "no guard", "auto"])


@pytest.mark.parametrize("block", [TIS, {"routing_replay": True}, {"guard": "stop"}, AUTO | {"guard": "stop"}])
def test_altered_tokens_stop_a_run_that_relies_on_them_unless_the_check_is_off(block):
    with pytest.raises(TimError, match=r"trajectory stale, turn 1: at index 2.*token_passthrough=false"):
        step(start(block), rollouts(audits=ALTERED))
    unchecked = start(block | {"token_passthrough": False, "guard": "none"})
    assert "tim/passthrough_checked_ratio" not in step(unchecked, rollouts(audits=ALTERED))


@LENIENT
@pytest.mark.parametrize("audit", [ALTERED[1], Audit(None, [], fallback="it has no routes")], ids=["tokens", "routes"])
def test_an_unsound_row_gets_plain_weights_and_is_counted_and_named(block, audit, capsys):
    run = start(block)
    weights = run.before_update(rollouts(audits=[Audit(None, []), audit, None]), 6)
    assert weights[1][:2].tolist() == [1, 1]
    assert weights[0][0] == pytest.approx(math.exp(-0.5) if block is AUTO else 1)
    assert run.end_step()["tim/fallback_row_ratio"] == 0.5
    assert re.search(r"1 of 2 rows are trained as without the plugin.*trajectory stale", capsys.readouterr().err)


@LENIENT
@pytest.mark.parametrize("value", [math.nan, -math.inf, -9999.0])
def test_tokens_with_no_usable_log_prob_keep_their_plain_loss_for_any_number_of_steps(block, value):
    run = start(block)
    batch = rollouts(rollout_log_probs=torch.full((3, 3), value))
    for number in range(2 * EMPTY_STEP_LIMIT):
        weights = run.before_update(batch, number)
        metrics = run.end_step()
    assert torch.stack(weights).equal(batch.mask.float())
    assert (metrics["tim/non_finite_ratio"], metrics["tim/dropped_token_ratio"]) == (1, 0)


@pytest.mark.parametrize("value", [0.0, 0.5], ids=["filler", "probabilities"])
def test_values_that_are_no_log_probs_end_only_a_run_that_weighs_by_them_on_request(value):
    batch = rollouts(rollout_log_probs=torch.full((3, 3), value))
    run = start(AUTO)
    assert all(row.eq(1).all() for row in run.before_update(batch, 6)[:2])
    assert run.end_step()["tim/fallback_row_ratio"] == step(start({}), batch)["tim/fallback_row_ratio"] == 1
    with pytest.raises(TimError, match=r"^rollout_log_probs"):
        step(start(TIS), batch)


@pytest.mark.parametrize("block", [{"guard": "stop"}, TIS, AUTO, {"bypass": True}])
@pytest.mark.parametrize("top_p", [0.9, 0.5])
def test_a_policy_that_has_learnt_its_answer_is_not_taken_for_filler(block, top_p):
    """Each token is alone in the nucleus, so the engine gives 0, and the trainer a little above log(top_p)."""
    trainer = torch.full((3, 3), 0.8 * math.log(top_p))
    batch = rollouts(rollout_log_probs=torch.zeros(3, 3), old_log_probs=None if "bypass" in block else trainer)
    run = start(block, top_p=top_p)
    run.guard.stops = False  # unreplayed top-p is an anomaly of its own
    run.before_update(batch, 6)
    run.after_update([], {0: trainer[0]} if "bypass" in block else {})
    assert run.end_step()["tim/fallback_row_ratio"] == 0


def test_filler_under_bypass_is_refused_once_the_trainer_has_scored_it():
    run = start({"bypass": True})
    run.before_update(rollouts(rollout_log_probs=torch.zeros(3, 3), old_log_probs=None), 6)
    with pytest.raises(TimError, match="filler"):
        run.after_update([], {0: torch.full((3,), -2.0)})


def test_a_row_whose_loop_gave_no_log_probs_is_trained_and_not_measured():
    batch = rollouts(audits=[Audit(None, []), Audit(None, [], fallback="no log-probs", has_log_probs=False), None])
    batch.rollout_log_probs[1] = math.nan
    run = start(AUTO)
    assert run.before_update(batch, 6)[1][:2].tolist() == [1, 1]
    metrics = run.end_step()
    assert (metrics["tim/non_finite_ratio"], metrics["tim/fallback_row_ratio"]) == (0, 0.5)


@pytest.mark.parametrize("block", [{}, AUTO, TIS])
def test_a_reward_that_is_not_finite_is_told_and_ends_only_a_run_set_to_stop(block, capsys):
    run = start(block)
    run.before_update(rollouts(), 6)
    run.after_update([{"non_finite_advantages": 3}], {})
    run.end_step()
    assert "advantages is NaN or infinite at 3 sampled tokens" in capsys.readouterr().err
    with pytest.raises(TimError, match="Check the rewards"):
        start(block | {"guard": "stop"}).after_update([{"non_finite_advantages": 3}], {})


def test_the_share_that_reencoding_would_change_is_logged():
    batch = rollouts(audits=[Audit(None, [], reencoding_differs=True), Audit(None, []), None])
    assert step(start({}), batch)["tim/reencoding_differs_ratio"] == 0.5


def test_tokens_that_could_not_be_checked_are_reported(capsys):
    assert step(start({}), rollouts(audits=[Audit(None, []), None, None]))["tim/passthrough_checked_ratio"] == 0.5
    assert "1 of 2 trajectories were not followed through" in capsys.readouterr().err


def test_a_run_that_rejects_everything_warns_and_then_stops_with_advice(capsys):
    run, clean = start(REJECT_ALL), rollouts(old_log_probs=rollouts().rollout_log_probs)
    for batch in [rollouts()] * (EMPTY_STEP_LIMIT - 1) + [clean] + [rollouts()] * (EMPTY_STEP_LIMIT - 1):
        step(run, batch)
    assert "Every token was dropped" in capsys.readouterr().err
    with pytest.raises(TimError, match=r"5 steps in a row.*k3 is 0.087. Loosen tim.corrections.sequence_rejection"):
        step(run, rollouts())


def test_guard_none_silences_warnings(capsys):
    step(start(REJECT_ALL | {"guard": "none"}), rollouts())
    assert not capsys.readouterr().err


def captured(folder):
    return [json.loads(line) for path in sorted(folder.iterdir()) for line in path.read_text().splitlines()]


def test_captures_line_up_with_the_tokens_and_leave_padding_out(tmp_path):
    run = start({"capture": {"dir": str(tmp_path), "every": 2}})
    step(run, rollouts(), 5)
    step(run, rollouts(), 6)
    run.close()
    first, second = captured(tmp_path)
    assert first == {
        "format": 1,
        "token_ids": [7, 8, 1, 2, 3],
        "mask": [0, 0, 1, 1, 1],
        "rollout_log_probs": [None, None, -1, -1, -1],
        "trainer_log_probs": [None, None, -1.5, -1.5, -1.125],
        "weight_versions": [None, None, 3, 3, 5],
        "turns": [2],
        "id": "resumed",
        "step": 6,
        "trainer_version": 5,
        "advantage": 1.0,
        "temperature": 0.7,
        "top_p": 1.0,
        "top_k": 0,
        "fp32_lm_head": False,
        "sampling_replay": False,
        "record": ANY,
    }
    assert (second["token_ids"], second["advantage"]) == ([7, 4, 5], -1)


def test_under_bypass_the_first_mini_batch_is_measured_and_captured(tmp_path):
    run = start({"bypass": True, "capture": {"dir": str(tmp_path)}})
    for theta in (-2.25, -9.0):  # two updates in one step; only the first has the old policy
        run.before_update(rollouts(old_log_probs=None), 6)
        run.after_update([], {1: torch.full((2,), theta)})
    assert run.end_step()["tim/k1"] == 0.25
    run.close()
    assert [record["trainer_log_probs"] for record in captured(tmp_path)] == [[None, -2.25, -2.25]]


def test_one_batch_may_skip_the_recompute_and_the_config_stays_as_read():
    run = start({"corrections": {"tis": {}}})
    before = run.config.model_dump()
    assert run.before_update(rollouts(old_log_probs=None), 6)[0].tolist() == [1, 1, 1]
    run.end_step()
    assert run.before_update(rollouts(), 7)[0][0] == pytest.approx(math.exp(-0.5))
    assert run.config.model_dump() == before
