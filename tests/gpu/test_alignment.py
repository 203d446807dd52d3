"""What a CPU cannot show: tensor-core logits, and autograd's own thread."""

import pytest
import torch

from tests.align.models import gradients, loss_of, random_routes, step, tiny, token_ids
from tim_plugin import generate, replay_routes, score
from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.hf.routers import route_layout

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("blockwise", [False, True])
def test_the_head_matches_float64(dtype, blockwise):
    torch.manual_seed(0)
    low = [(torch.randn(rows, 64, device="cuda") / 2).to(dtype).requires_grad_() for rows in (32, 20_000)]
    wide = [value.detach().double().requires_grad_() for value in low]
    tokens = torch.randint(20_000, (32, 1), device="cuda")
    exact = (wide[0] @ wide[1].T).log_softmax(-1).gather(1, tokens)[:, 0]
    if blockwise:
        ours = head_log_probs(*low, tokens[:, 0])[0]
    else:
        ours = fp32_linear(*low).log_softmax(-1).gather(1, tokens)[:, 0]
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-4)
    (ours.sum() + exact.sum()).backward()
    for narrow, reference in zip(low, wide, strict=True):
        assert (narrow.grad - reference.grad).norm() < 0.01 * reference.grad.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_after_the_context(reentrant):
    model, ids = tiny().cuda().train(), token_ids().cuda()
    routes = random_routes(route_layout(model))
    with replay_routes(model, routes):
        expected = step(model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with replay_routes(model, routes) as replay:
        logits, loss = loss_of(model, ids)
    loss.backward()
    torch.testing.assert_close({"logits": logits, **gradients(model)}, expected, rtol=1e-4, atol=1e-5)
    assert replay.counts.is_cuda
    assert replay.counts[1] == routes[..., 0].numel()


def test_generate_and_score_agree():
    model = tiny().cuda()
    trajectories = generate(model, [[5, 6, 7], [9]], 8, 0.8, 0.9, routing_replay=True, sampling_replay=True)
    for trajectory, scores in zip(trajectories, score(model, trajectories, 0.8), strict=True):
        assert scores.tolist() == pytest.approx(trajectory.rollout_log_probs, abs=1e-3)
