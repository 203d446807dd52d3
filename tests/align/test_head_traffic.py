"""What the float32 head asks of a GPU at Qwen3's shapes, counted on the meta device, which takes a GPU's path."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.align.models import tiny, token_ids
from tests.fixtures.head_paths import BLOCKS, STOCK, WHOLE, inputs, traffic
from tests.fixtures.traffic import count
from tim_plugin import TimError
from tim_plugin.align import head, products
from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.align.token_scores import LogitScaling, token_scores


@pytest.mark.parametrize(
    ("work", "hidden"), [("recompute", 2048), ("update", 2048), ("update with an entropy loss", 4096)]
)
@pytest.mark.parametrize("path", [BLOCKS, WHOLE])
def test_within_a_twentieth_of_the_fused_path_and_on_bf16_factors_alone(path, work, hidden):
    ours, stock = traffic(path, work, hidden), traffic(STOCK, work, hidden)
    assert set(ours.flops) == {torch.bfloat16} and ours.flops.total() <= 1.05 * stock.flops.total()
    assert ours.moved <= 1.05 * stock.moved and not ours.reads
    assert path == WHOLE or ours.peak <= stock.peak


def test_ten_times_the_tokens_move_at_most_ten_times_the_bytes():
    assert traffic(BLOCKS, "update", 2048, 327_680).moved <= 10 * traffic(BLOCKS, "update", 2048).moved


@pytest.mark.parametrize("scaling", [LogitScaling(1.0, None), None], ids=["in blocks", "whole logits"])
def test_an_entropy_that_no_loss_uses_costs_the_backward_pass_nothing(scaling):
    model, ids = tiny("qwen3", vocab_size=512), token_ids()

    def moved(entropy, *used):
        with token_scores(model, ids, torch.ones(ids.shape), None, scaling, entropy=entropy):
            scores = model(ids)
        assert scores["entropy"].isfinite().all() == entropy
        return count(lambda: torch.autograd.grad(sum(scores[name].sum() for name in used), model.lm_head.weight)).moved

    without, logged, trained = moved(False, "log_probs"), moved(True, "log_probs"), moved(True, "log_probs", "entropy")
    assert logged < 0.95 * trained and (logged == without or scaling is None)


class TensorCores(TorchDispatchMode):
    """Gives a CPU the products into float32 that CUDA has, and refuses any other."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ not in ("mm", "addmm", "addmm_"):
            return func(*args, **kwargs)
        *total, left, right, dtype = args
        assert left.dtype == right.dtype == torch.bfloat16 and dtype == torch.float32
        result = sum(total, left.float() @ right.float())
        return kwargs["out"].copy_(result) if kwargs else result


@pytest.mark.parametrize("blocks", [True, False])
def test_the_path_of_a_gpu_matches_float64(blocks, monkeypatch):
    for module in (head, products):
        monkeypatch.setattr(module, "has_mixed_mm", lambda *_: True)
    torch.manual_seed(0)
    *low, tokens = inputs(24, 32, 300, "cpu")
    wide = [each.detach().double().requires_grad_() for each in low]

    def scores(logits):
        log_probs = logits.log_softmax(-1)
        return log_probs[range(24), tokens], -(log_probs.exp() * log_probs).sum(-1)

    with TensorCores():
        ours = torch.stack(head_log_probs(*low, tokens) if blocks else scores(head.fp32_linear(*low)))
        grads = torch.autograd.grad(ours.sum(), low)
    exact = torch.stack(scores(wide[0] @ wide[1].T))
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5)
    for found, expected in zip(grads, torch.autograd.grad(exact.sum(), wide), strict=True):
        assert (found - expected).norm() < 2**-8 * expected.norm()


def test_a_gpu_that_cannot_multiply_into_float32_is_refused(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    states, weight, tokens = inputs(4, 8, 16, "cpu")
    for score in (lambda: head_log_probs(states, weight, tokens)[0], lambda: head.fp32_linear(states, weight)):
        with pytest.raises(TimError, match=r"torch 2\.8 or later"):
            score().sum().backward()
