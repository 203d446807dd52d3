import copy
from types import SimpleNamespace

import pytest
import torch

from tests.exact.models import model_of


def share(first, **steps):
    unchanged = dict.fromkeys(["gather_hidden", "merge_terms", "gather_output"], lambda x: x)
    return SimpleNamespace(first=first, **unchanged | steps)


@pytest.fixture
def layer():
    """gpt-oss's experts, which are transposed and have biases, and their inputs."""
    experts = model_of("gpt_oss", torch.bfloat16).model.layers[0].mlp.experts.requires_grad_(False)
    weights, chosen = torch.rand(23, 8).topk(3)
    return experts, (torch.randn(23, 84).bfloat16(), chosen, weights)


def test_ranks_that_hold_some_experts_each_give_the_same_bits(layer):
    experts, inputs = layer
    terms = []

    def add_up(own):
        terms.append(own)
        return sum(terms)

    for first in (0, 4):
        part = copy.deepcopy(experts)
        for parameter in part.parameters():
            parameter.data = parameter[first : first + 4]
        part.expert_share = share(first, merge_terms=add_up)
        found = part(*inputs)
    assert torch.equal(terms[0].any(-1), inputs[1].T < 4)
    assert torch.equal(found, experts(*inputs))


def test_a_rank_that_holds_some_columns_gives_their_bits(layer):
    experts, inputs = layer
    seen = []
    experts.expert_share = share(0, gather_hidden=lambda hidden: seen.append(hidden) or hidden)
    expected = experts(*inputs)
    for parameter in experts.parameters():
        parameter.data = parameter[..., :40].contiguous()
    experts.expert_share = share(
        0,
        gather_hidden=lambda hidden: torch.cat([hidden, seen[0][:, 20:]], -1),
        gather_output=lambda x: torch.cat([x, expected[:, 40:]], -1),
    )
    assert torch.equal(experts(*inputs), expected)
