import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tim_plugin import TimError, generate
from tim_plugin.data.sampling_sets import SamplingSets, truncate
from tim_plugin.data.set_codec import decode_sets, decode_top, encode_sets, encode_top
from tim_plugin.data.top_log_probs import TopLogProbs
from tim_plugin.engine.sampler import Sampling
from tim_plugin.remote.draws import Recording, SamplerOutput


@given(st.lists(st.lists(st.sampled_from([0, 255, 256, 65_536, 2**24, 2**31 - 1]), max_size=4), max_size=5))
def test_the_text_holds_every_id_and_every_bit(lists):
    sets = SamplingSets.from_lists(lists)
    top = TopLogProbs(sets, -sets.ids.float().sqrt())
    assert decode_sets(encode_sets(sets)) == sets and decode_top(encode_top(top)) == top


def test_an_id_of_a_large_vocabulary_takes_four_characters():
    sets = SamplingSets.from_lists([[150_000] * 300] * 10)
    assert len(encode_sets(sets)) == pytest.approx(4 * 3000, rel=0.01) and decode_sets(encode_sets(sets)) == sets


def test_the_engine_records_the_top_of_the_distribution_that_it_drew_from(tiny_moe):
    model = AutoModelForCausalLM.from_pretrained(tiny_moe)
    [first] = generate(model, [[7, 4, 5]], 3, 0.7, 0.8, top_log_probs=99)
    [later] = generate(model, [[*first.token_ids, 8]], 3, 0.7, 0.8, top_log_probs=99)
    joined = first.continued(later)
    ids, values = joined.top_log_probs.dense()
    expected = truncate(model(torch.tensor([joined.token_ids])).logits[0].roll(1, 0) / 0.7, 0.8, 0).log_softmax(-1)
    found = torch.zeros_like(expected).scatter_add(1, ids, values.exp())
    torch.testing.assert_close(found, expected.exp() * torch.tensor(joined.mask)[:, None], atol=1e-5, rtol=0)
    assert joined.truncated(len(first)) == first


def draws(probabilities, token):
    values, ids = torch.tensor([probabilities]).log().sort(descending=True, stable=True)
    return SamplerOutput(torch.tensor([token]), torch.tensor([probabilities[token]]).log(), ids[:, :3], values[:, :3])


@pytest.mark.parametrize(
    ("found", "kept"),
    [
        (draws([0.25, 0.0, 0.75, 0.0], 0).over_possible(), [2, 0]),
        (draws([0.1, 0.5, 0.3, 0.1], 2).over_nucleus(Sampling(1, 0.7, 3)), [1, 2]),
        (draws([0.1, 0.5, 0.3, 0.1], 1).over_nucleus(Sampling(1, 0.99, 1)), [1]),
        (draws([0.1, 0.5, 0.3, 0.1], 3).over_nucleus(Sampling(1, 0.85, 3)), [1, 2, 0, 3]),  # a tie at the edge
    ],
)
def test_a_set_follows_from_the_top_log_probs_and_holds_the_sampled_token(found, kept):
    assert found.sets == SamplingSets.from_lists([kept])
    top = found.top(3)
    assert top.tokens.ids.tolist() == kept[:3]
    beyond = found.log_probs.exp().item() * (len(kept) > 3)
    assert top.log_probs.exp().sum().item() + beyond == pytest.approx(1)


def test_the_engine_s_own_sets_cut_and_rescale_the_top():
    found = draws([0.1, 0.5, 0.3, 0.1], 2).over_given([[2, 1]], torch.tensor([0.375]).log())
    assert found.top(3).tokens.ids.tolist() == [1, 2]
    assert found.top(3).log_probs.exp().tolist() == pytest.approx([0.625, 0.375])
    with pytest.raises(TimError, match="returned 2 sampling sets for 1 tokens"):
        found.over_given([[1], [2]], found.log_probs)


def test_no_more_is_asked_of_an_engine_than_is_needed():
    nucleus = Sampling(1, 0.9, 40)
    assert Recording(sets=True).width(nucleus) == 40 < Recording(sets=True).width(nucleus, keeps_ties=True)
    assert Recording(sets=True, top=8, native=True).width(nucleus) == 8 and Recording(sets=True).width(Sampling()) == 0
