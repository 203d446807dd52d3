import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests import reference
from tests.batches import random_batch, run
from tim_plugin import Batch, TimError
from tim_plugin.align import logit_blocks
from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.config import parse_config
from tim_plugin.corrections.score_centering import centered_losses, centre

CLIP, MASK = {"action": "clip", "lower": None, "upper": 1.3}, {"action": "mask", "lower": 0.7, "upper": 1.6}
RULES, VOCABULARY, TOKENS = [None, CLIP, MASK], 200, 6


def problem(seed, top_k, noise=0.5):
    """Hidden states and a head, and for each position an engine's log-probs, its top tokens and its draw."""
    random = torch.Generator().manual_seed(seed)
    hidden, weight = torch.randn(TOKENS, 8, generator=random), torch.randn(VOCABULARY, 8, generator=random)
    engine = (hidden @ weight.T + noise * torch.randn(TOKENS, VOCABULARY, generator=random)).log_softmax(-1)
    tokens = torch.multinomial(engine.exp(), 1, generator=random)
    return hidden, weight, engine, engine.topk(top_k).indices, tokens, torch.randn(1, TOKENS, generator=random)


def ours(scored, engine, top, tokens, advantages, rule):
    """`scored` holds the trainer's log-probs of the sampled token and then of the top ones."""
    rollout, theta = engine.gather(1, tokens).T, scored[None, :, 0]
    batch = Batch(
        rollout_log_probs=rollout,
        old_log_probs=theta,
        mask=torch.ones_like(theta),
        advantages=advantages,
        log_probs=theta,
    )
    return centered_losses(batch, centre(scored[None, :, 1:], engine.gather(1, top)[None], rule), rule)[0]


@pytest.mark.parametrize("source", ["hidden states", "logits"])
@given(seed=st.integers(0, 999), top_k=st.sampled_from([1, 5, 16]), rule=st.sampled_from(RULES))
def test_losses_and_gradients_equal_float64(source, seed, top_k, rule):
    hidden, weight, engine, top, tokens, advantages = problem(seed, top_k)
    wide, narrow = weight.double().requires_grad_(), weight.requires_grad_()
    expected = []
    for row, q, ids, [y], advantage in zip(
        (hidden.double() @ wide.T).log_softmax(-1), engine.double().exp(), top, tokens, advantages[0], strict=True
    ):
        c, f = reference.centering(row[ids].exp().tolist(), q[ids].tolist(), rule)
        expected.append(-advantage * (f((row[y].exp() / q[y]).item()) * row[y] - row.new_tensor(c) @ row[ids]))
    if source == "logits":
        everything = (hidden @ narrow.T, torch.cat([tokens, top], 1), torch.ones(TOKENS), None)
        scored, _ = logit_blocks.in_blocks(logit_blocks.whole_scores, *everything)
    else:
        scored, _ = head_log_probs(hidden, narrow, tokens[:, 0], others=top)
    found, expected = ours(scored, engine, top, tokens, advantages, rule), torch.stack(expected)
    (found.sum() + expected.sum()).backward()
    torch.testing.assert_close(found.double(), expected, atol=2e-3, rtol=1e-3)  # rho divides two small differences
    torch.testing.assert_close(narrow.grad.double(), wide.grad, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("rule", RULES)
def test_a_reward_that_says_nothing_moves_nothing_once_it_is_centred(rule):
    """The gradient's mean over every token that the engine may draw, when the top k are the whole vocabulary."""
    hidden, weight, engine, *_ = problem(0, 1)
    logits, engine = (hidden[0] @ weight.T).double().requires_grad_(), engine[:1].double().log_softmax(-1)
    every = torch.arange(VOCABULARY)
    top, engines, advantages = every.expand(VOCABULARY, -1), engine.expand(VOCABULARY, -1), torch.ones(1, VOCABULARY)

    def drift(top):
        scored = logits.log_softmax(-1)[torch.cat([every[:, None], top], 1)]
        loss = ours(scored, engines, top, every[:, None], advantages, rule) @ engine[0].exp()
        return torch.autograd.grad(loss, logits)[0].norm()

    assert drift(top) < 1e-9 and drift(top[:, :0]) > 1e-2


@pytest.mark.parametrize("rule", RULES)
def test_with_no_mismatch_there_is_nothing_to_subtract(rule):
    top = problem(0, 5)[2].topk(5).values
    assert not centre(top, top, rule).norm.any()


@pytest.mark.parametrize("top_k", [5, VOCABULARY])
def test_the_logged_norm_is_that_of_the_gradient(top_k):
    hidden, weight, engine, top, *_ = problem(0, top_k)
    logits = (hidden @ weight.T).requires_grad_()
    found = centre(logits.log_softmax(-1).gather(1, top), engine.gather(1, top), CLIP)
    torch.testing.assert_close(found.norm, torch.autograd.grad(found.term.sum(), logits)[0].abs().sum(-1))


def test_unused_slots_and_overflows_leave_the_gradient_finite():
    trainer = torch.tensor([[-1.0, -torch.inf, torch.nan], [-torch.inf, -1.0, -2.0]], requires_grad=True)
    rollout = torch.tensor([[-0.5, -torch.inf, -3.0], [-torch.inf] * 3])
    found = centre(trainer, rollout, CLIP)
    found.term.sum().backward()
    assert trainer.grad.isfinite().all() and (trainer.grad != 0).tolist() == [[1, 0, 0], [0, 0, 0]]


class LargestFloat32(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("source", ["hidden states", "logits", "a shard"])
def test_float32_logits_never_exist_whole(source, monkeypatch):
    rows, vocabulary = 256, 4096
    monkeypatch.setattr(logit_blocks, "_BLOCK_LOGITS", 16 * vocabulary)
    hidden, weight = torch.ones(rows, 8).bfloat16(), torch.ones(vocabulary, 8).bfloat16().requires_grad_()
    tokens, temperature = torch.arange(9).expand(rows, -1), torch.ones(rows)
    with LargestFloat32() as largest:
        if source == "hidden states":
            scored = head_log_probs(hidden, weight, tokens[:, 0], others=tokens[:, 1:])[0]
        elif source == "logits":
            scored = logit_blocks.in_blocks(logit_blocks.whole_scores, hidden @ weight.T, tokens, temperature, None)[0]
        else:
            scored = logit_blocks.shard_scores(hidden @ weight.T, tokens, temperature, None, 0, 1, lambda x: x)[0]
        centre(scored[:, 1:], torch.full((rows, 8), -3.0), None).term.sum().backward()
    assert weight.grad.any() and 0 < largest.elements <= rows * vocabulary / 16


def test_what_it_cannot_centre_is_refused():
    with pytest.raises(TimError, match="tis has level=sequence"):
        parse_config({"score_centering": True, "corrections": {"tis": {"level": "sequence"}}})
    with pytest.raises(TimError, match=r"tim\.score_centering\.top_k is 0"):
        parse_config({"score_centering": {"top_k": 0}})
    with pytest.raises(TimError, match=r"correct\(\) does not see"):
        run(random_batch(0), score_centering=True)
