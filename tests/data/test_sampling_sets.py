import math

import pytest
import torch

from tim_plugin import TimError
from tim_plugin.data.sampling_sets import SamplingSets, log_probs_over_sets
from tim_plugin.engine.sampler import Sampling

LOGITS = torch.tensor([[0.5, 0.3, 0.15, 0.05]] * 2).log()
TOKENS = torch.tensor([0, 1])


def test_top_p_gives_a_ratio_of_the_kept_mass_until_the_set_is_replayed():
    engine = Sampling(top_p=0.75).log_probs(LOGITS)
    rollout, sets = engine.diagonal(), SamplingSets.from_mask(engine.isfinite())
    assert sets == SamplingSets.from_lists([[0, 1], [0, 1]])
    assert (LOGITS.diagonal() - rollout).exp().tolist() == pytest.approx([0.8, 0.8])
    assert log_probs_over_sets(LOGITS, TOKENS, sets).equal(rollout)


def test_a_token_outside_the_trainers_own_top_k_gets_a_finite_log_prob():
    token, sets = torch.tensor([2]), SamplingSets.from_lists([[0, 2]])
    assert Sampling(top_k=2).log_probs(LOGITS)[0, 2] == -math.inf
    assert log_probs_over_sets(LOGITS[:1], token, sets).item() == pytest.approx(math.log(0.15 / 0.65))


def test_values_and_gradients_match_float64():
    logits = torch.randn(3, 10, generator=torch.Generator().manual_seed(0)).requires_grad_()
    wide, lists, tokens = logits.detach().double().requires_grad_(), [[7, 2, 4], [], [9]], [2, 5, 9]
    ours = log_probs_over_sets(logits, torch.tensor(tokens), SamplingSets.from_lists(lists), 0.7)
    masses = (wide / 0.7).exp()
    exact = torch.stack([(masses[i, tokens[i]] / masses[i, lists[i] or slice(None)].sum()).log() for i in range(3)])
    (ours.sum() + exact.sum()).backward()
    torch.testing.assert_close((ours, logits.grad), (exact.float(), wide.grad.float()))


def test_indexing_and_joining():
    lists = [[1, 2], [], [3], [4, 5, 6]]
    sets = SamplingSets.from_lists(lists)
    assert sets[1:] == SamplingSets.from_lists(lists[1:])
    assert sets[torch.tensor([3, 0])] == SamplingSets.from_lists([lists[3], lists[0]])
    assert SamplingSets.cat([sets[:0], sets[:2], sets[2:]]) == sets
    assert SamplingSets.from_mask(torch.ones(2, 9, dtype=torch.bool)) == SamplingSets.whole(2)


@pytest.mark.parametrize(
    ("lists", "message"), [([[0], [0]], "token 1 is not in"), ([[0], [1, 4]], "has 4"), ([[0]], "1 sampling sets")]
)
def test_sets_that_do_not_fit_the_tokens_are_refused(lists, message):
    with pytest.raises(TimError, match=message):
        log_probs_over_sets(LOGITS, TOKENS, SamplingSets.from_lists(lists))
