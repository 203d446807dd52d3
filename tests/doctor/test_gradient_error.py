import math
from dataclasses import replace

import pytest
import torch

from tests.align.models import tiny
from tim_plugin import TimConfig, TimError, generate, make_exact, score
from tim_plugin.doctor.calibrate import gradient_error
from tim_plugin.doctor.calibrate.gradient_error import _Sample, format_ranking, rank_corrections

CANDIDATES = {
    "none": TimConfig(),
    "tis": TimConfig(corrections={"tis": {"upper": 1.5}}),
    "bypass": TimConfig(bypass=True),
    "reject all": TimConfig(corrections={"sequence_rejection": {"threshold": 1e-12}}),
}


@pytest.fixture(scope="module")
def model():
    model = tiny("llama", vocab_size=6, num_hidden_layers=1).eval()
    make_exact(model)
    return model


def sample(model, count, tokens, temperature, seed=0):
    """A wrong temperature is a mismatch with a bias. The reward is for token 3."""
    trajectories = generate(model, [[1, 2]] * count, tokens, temperature, seed=seed)
    return trajectories, [each.token_ids[2:].count(3) - 0.3 for each in trajectories]


def test_errors_match_float64(model):
    trajectories, advantages = sample(model, 10, 3, 0.5)
    wide = tiny("llama", vocab_size=6, num_hidden_layers=1).double()
    ids, gain = torch.tensor([each.token_ids for each in trajectories]), torch.tensor(advantages)[:, None]
    log_probs = wide(ids).logits[:, 1:-1].log_softmax(-1).gather(2, ids[:, 2:, None])[..., 0]
    ratio = (log_probs.detach() - torch.tensor([each.rollout_log_probs[2:] for each in trajectories])).exp()

    def gradient(objective):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(objective.mean(), wide.parameters(), retain_graph=True)]
        )

    truth = gradient(ratio.prod(1, True) / ratio.prod(1).mean() * gain * log_probs)
    moving = ratio * (log_probs - log_probs.detach()).exp()
    objectives = {
        "none": gain * log_probs,
        "tis": ratio.clamp(max=1.5) * gain * log_probs,
        "bypass": torch.minimum(moving * gain, moving.clamp(0.8, 1.2) * gain),
        "reject all": 0 * log_probs,
    }
    expected = {name: float((gradient(value) - truth).norm() / truth.norm()) for name, value in objectives.items()}
    ranking = rank_corrections(model, trajectories, advantages, CANDIDATES)
    assert {row.name: row.error for row in ranking.rows} == pytest.approx(expected, rel=1e-3)
    assert [row.name for row in ranking.rows] == sorted(expected, key=expected.get)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "100.0%" in next(line for line in format_ranking(ranking).splitlines() if line.startswith("reject all"))


def test_without_mismatch_nothing_errs_and_the_noise_falls_with_the_sample(model):
    small, large = (rank_corrections(model, *sample(model, n, 2, 1.0), {"tis": CANDIDATES["tis"]}) for n in (12, 160))
    assert (small.rows[0].error, small.rows[0].cosine, small.ess) == pytest.approx((0, 1, 1), abs=1e-5)
    assert 0 < large.noise_floor < small.noise_floor / 1.5


def test_against_exact_rollouts_the_unbiased_correction_wins(model):
    candidates = {"none": TimConfig(), "tis": TimConfig(corrections={"tis": {"upper": 100}})}
    reference = sample(model, 160, 1, 1.0, seed=1)
    ranking = rank_corrections(model, *sample(model, 160, 1, 4.0), candidates, reference=reference)
    assert [row.name for row in ranking.rows] == ["tis", "none"]
    assert ranking.rows[0].error < 3 * ranking.noise_floor


def test_collapsed_weights_are_flagged_and_bad_input_is_named(model):
    trajectories, advantages = sample(model, 8, 2, 1.0)
    trajectories[0] = replace(trajectories[0], rollout_log_probs=[0, 0, -15.0, math.nan])
    assert "not reliable" in format_ranking(rank_corrections(model, trajectories, advantages, {"none": TimConfig()}))
    with pytest.raises(TimError, match="7 advantages for 8"):
        rank_corrections(model, trajectories, advantages[1:], CANDIDATES)
    with pytest.raises(TimError, match="all 0"):
        rank_corrections(model, trajectories, [0.0] * 8, CANDIDATES)


def test_a_candidate_costs_only_the_rows_in_which_it_differs_from_the_one_before(model):
    trajectories, advantages = sample(model, 12, 3, 0.5)
    sampled = _Sample(model, trajectories, advantages, 1.0)
    whole = torch.ones_like(sampled.trainer)
    some = whole.index_fill(0, torch.tensor([2, 7]), 0.5)
    candidates = {"whole": whole, "far": 2 * whole, "some": some, "the same": whole, "none": 0 * whole}
    expected = {name: sampled.gradient(weights) for name, weights in candidates.items()}
    rows = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: rows.append(len(args[0]))):
        for name, found in sampled.gradients(candidates):
            torch.testing.assert_close(found, expected.pop(name))
    assert not expected
    assert rows == [12, 2, 12]


def test_in_bfloat16_a_small_error_keeps_its_digits():
    """Rounding the whole gradient would move it by more than this error."""
    plain = tiny("llama", vocab_size=6, num_hidden_layers=1).eval()
    rollouts = sample(plain, 12, 3, 0.995)
    candidates = {name: CANDIDATES[name] for name in ("none", "tis")}
    wide = rank_corrections(plain, *rollouts, candidates)
    narrow = rank_corrections(plain, *rollouts, candidates, gradient_dtype=torch.bfloat16)
    assert 0 < wide.rows[0].error < 0.005
    assert [row.error for row in narrow.rows] == pytest.approx([row.error for row in wide.rows], rel=0.02)
    assert narrow.rows[0].error != wide.rows[0].error


def test_a_pass_holds_a_bounded_number_of_tokens(model, monkeypatch):
    monkeypatch.setattr(gradient_error, "_PASS_TOKENS", 16)
    rollouts = sample(model, 12, 3, 0.5)
    sizes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: sizes.append(args[0].numel())):
        rank_corrections(model, *rollouts, CANDIDATES)
    assert max(sizes) == 15


@pytest.mark.parametrize("rows", [13, 64])
def test_the_noise_floor_is_the_standard_error_of_the_rows_own_gradients(model, rows):
    trajectories, advantages = sample(model, rows, 2, 1.0)
    tokens = sum(sum(trajectory.mask) for trajectory in trajectories)
    terms = []
    for trajectory, advantage in zip(trajectories, advantages, strict=True):
        parts = torch.autograd.grad(score(model, [trajectory])[0].sum() * advantage / tokens, list(model.parameters()))
        terms.append(torch.cat([part.flatten() for part in parts]).double())
    terms = torch.stack(terms)
    expected = (rows * terms.var(0).sum()).sqrt() / terms.sum(0).norm()
    assert rank_corrections(model, trajectories, advantages, {}).noise_floor == pytest.approx(float(expected), rel=0.2)
