"""The built-in engine's routes and sampling sets, from `generate` to `score`."""

from dataclasses import replace

import pytest
import torch

from tests.align.models import tiny
from tim_plugin import TimError, generate, record_routes, score, use_fp32_lm_head

PROMPTS = [[5, 6, 7, 8, 9], [11], [20, 21, 22]]
BOTH = {"routing_replay": True, "sampling_replay": True}


def differences(model, trajectories, temperature=1.0, **options):
    with torch.no_grad():
        scores = score(model, trajectories, temperature, **options)
    pairs = zip(scores, trajectories, strict=True)
    return torch.cat(
        [(ours - torch.tensor(each.rollout_log_probs))[torch.tensor(each.mask) > 0] for ours, each in pairs]
    )


def test_recorded_routes_line_up_when_rows_finish_at_different_times():
    model = tiny(mlp_only_layers=[1], eos_token_id=list(range(40, 55)))
    trajectories = generate(model, PROMPTS, 12, routing_replay=True)
    assert len({sum(each.mask) for each in trajectories}) > 1
    assert [replace(each, routes=None) for each in trajectories] == generate(model, PROMPTS, 12)
    for trajectory in trajectories:
        with record_routes(model) as recorder:
            model(torch.tensor([trajectory.token_ids[:-1]]))
        assert trajectory.routes.dtype == torch.int8
        assert trajectory.routes.tolist() == [*recorder.routes[0].tolist(), [[-1, -1], [-1, -1]]]


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(0.7, 0.8, 0), (1.5, 1, 5), (1.3, 0.9, 20), (1, 1, 0), (0, 0.5, 0)]
)
def test_with_sets_both_sides_mean_one_distribution(temperature, top_p, top_k):
    model = tiny()
    trajectories = generate(model, PROMPTS, 6, temperature, top_p, top_k, **BOTH)
    assert differences(model, trajectories, temperature).abs().max() < 1e-4
    if temperature and (top_p < 1 or top_k):
        assert differences(model, trajectories, temperature, sampling_replay=False).mean() < -0.05
    else:
        assert not any(len(each.sampling_sets.ids) for each in trajectories)


def test_replay_lowers_the_mismatch_of_a_bf16_engine():
    trainer = tiny(norm_topk_prob=True).bfloat16().float()
    engine = tiny(dtype=torch.bfloat16, norm_topk_prob=True)
    engine.load_state_dict(trainer.state_dict())
    stock = generate(engine, PROMPTS * 8, 24, routing_replay=True)
    replayed = differences(trainer, stock).square().mean()
    assert replayed < differences(trainer, stock, routing_replay=False).square().mean() / 2


def test_the_engine_samples_from_the_float32_head():
    engine = tiny(dtype=torch.bfloat16)
    use_fp32_lm_head(engine)
    [greedy] = generate(engine, PROMPTS[:1], 1, temperature=0)
    states = engine.model(torch.tensor(PROMPTS[:1])).last_hidden_state[0, -1].double()
    exact = (engine.lm_head.weight.double() @ states).log_softmax(-1).max()
    assert greedy.rollout_log_probs[-1] == pytest.approx(exact.item(), abs=1e-5)


def test_a_rollout_resumed_under_new_weights_keeps_its_first_routes():
    [first] = generate(tiny(), PROMPTS[:1], 3, top_k=4, **BOTH)
    [later] = generate(tiny(seed=1), [first.token_ids], 2, top_k=3, **BOTH)
    first.weight_versions, later.weight_versions = [None] * 5 + [0] * 3, [None] * 8 + [1] * 2
    assert not later.routes[:7].equal(first.routes[:7])
    joined = first.continued(later)
    assert joined.mask == [0] * 5 + [1] * 5
    assert joined.rollout_log_probs == first.rollout_log_probs + later.rollout_log_probs[8:]
    assert joined.routes.equal(torch.cat([first.routes[:7], later.routes[7:]]))
    assert joined.sampling_sets.sizes.tolist() == [0] * 5 + [4, 4, 4, 3, 3]
    assert joined.weight_versions[5:] == [0, 0, 0, 1, 1]
    assert joined.truncated(7) == first.truncated(7) != later.truncated(7)
    assert differences(tiny(), [joined.truncated(8)]).abs().max() < 1e-4
    with pytest.raises(TimError, match="index 0"):
        first.continued(replace(later, token_ids=[1, *later.token_ids[1:]]))
    with pytest.raises(TimError, match="only one part"):
        first.continued(replace(later, routes=None))


def test_what_is_switched_on_but_missing_is_an_error():
    model = tiny()
    first, second, _ = generate(model, PROMPTS, 2, **BOTH)
    with pytest.raises(TimError, match="trajectory 1 returned no routes"):
        score(model, [first, replace(second, routes=None)])
    with pytest.raises(TimError, match="no sampling sets"):
        score(model, [replace(first, sampling_sets=None)], sampling_replay=True)
    with pytest.raises(TimError, match="routes has 6 entries for 7"):
        replace(first, routes=first.routes[1:])
    with pytest.raises(TimError, match="routes of qwen3 cannot"):
        generate(tiny("qwen3"), PROMPTS, routing_replay=True)
