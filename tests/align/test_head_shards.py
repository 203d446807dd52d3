"""The head in blocks over a vocabulary that ranks share, against float64 on the whole."""

import pytest
import torch

from tests.serve.ranks import groups_of, on_ranks
from tim_plugin.align.head_log_probs import VocabularyShard, head_log_probs
from tim_plugin.data.placed_sets import PlacedSets
from tim_plugin.data.sampling_sets import SamplingSets

TOKENS, WIDTH, VOCABULARY = 12, 16, 768


@pytest.mark.parametrize("has_sets", [False, True])
@pytest.mark.parametrize("ranks", [2, 3])
def test_scores_and_gradients_match_float64(ranks, has_sets):
    generator = torch.Generator().manual_seed(ranks)
    hidden, weight, pulls = (
        torch.randn(size, generator=generator) for size in ((TOKENS, WIDTH), (VOCABULARY, WIDTH), (TOKENS, 4))
    )
    temperature = torch.rand(TOKENS, generator=generator) + 0.5
    ids = torch.randint(VOCABULARY, (TOKENS, 3), generator=generator)
    ids[0] = torch.tensor([1, 2, 3])  # a set of which the later ranks hold nothing
    kept = torch.zeros(TOKENS, VOCABULARY, dtype=torch.bool).scatter_(1, ids, True)
    kept[1 if has_sets else slice(None)] = True

    def on_rank(group, rows):
        shard = VocabularyShard(group.rank_in_group, ranks, lambda own: group.all_gather(own[..., None], -1))
        sets = SamplingSets.from_mask(kept) if has_sets else None
        with torch.enable_grad():
            leaves = hidden.clone().requires_grad_(), rows.clone().requires_grad_()
            log_probs, entropy = head_log_probs(
                *leaves, ids[:, 0], temperature, sets=sets, others=ids[:, 1:], shard=shard
            )
            scores = torch.cat([log_probs, entropy[:, None]], 1)
            return scores.detach(), *torch.autograd.grad(scores, leaves, pulls)

    scores, by_hidden, by_weight = zip(*on_ranks(on_rank, groups_of(ranks), weight.chunk(ranks)), strict=True)

    leaves = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logits = leaves[0] @ leaves[1].T / temperature[:, None]
    log_probs = logits.masked_fill(~kept, -torch.inf).log_softmax(-1).gather(1, ids)
    expected = torch.cat([log_probs, torch.distributions.Categorical(logits=logits).entropy()[:, None]], 1)
    gradients = torch.autograd.grad(expected, leaves, pulls.double())
    for found, truth in zip(
        (*scores, sum(by_hidden), torch.cat(by_weight)), (*[expected] * ranks, *gradients), strict=True
    ):
        torch.testing.assert_close(found.double(), truth.detach(), rtol=1e-4, atol=1e-4)


def test_a_rank_with_some_of_the_tokens_uses_only_their_sets():
    """As under context parallelism, in another order and with padding. Some sets name an id twice."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(VOCABULARY, (30, 4), generator=generator)
    ids[::3, 3] = ids[::3, 1]
    sets = SamplingSets.from_lists([[], *ids[1:].tolist()])
    places = torch.tensor([29, 28, 27, 0, 3, 4, 5, 6, 12, 0, 0, 0])
    hidden = torch.randn(TOKENS, WIDTH, generator=generator, requires_grad=True)
    weight = torch.randn(VOCABULARY, WIDTH, generator=generator, requires_grad=True)
    tokens = ids[places, 0]
    found, _ = head_log_probs(hidden, weight, tokens, sets=PlacedSets(sets, sets.ids, sets.sizes, places))

    kept = torch.zeros(TOKENS, VOCABULARY, dtype=torch.bool).scatter_(1, ids[places], True)
    kept[places == 0] = True
    logits = hidden.double() @ weight.double().T
    expected = logits.masked_fill(~kept, -torch.inf).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(scores.sum(), (hidden, weight)) for scores in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
