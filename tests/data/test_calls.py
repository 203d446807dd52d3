import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tim_plugin import TimError
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.passthrough import audit
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.token_chain import TokenChain
from tim_plugin.data.top_log_probs import TopLogProbs


def made(*requests):
    """Calls whose every route is that call's number, so that a row shows where it came from."""
    calls = []
    for number, (prompt, sampled) in enumerate(requests):
        call = EngineCall(prompt, sampled, 0, SamplingSets.from_lists([[token] for token in sampled]), earlier=calls)
        call.top = TopLogProbs(call.sets, -call.sets.ids.float())
        call.keep_routes(torch.full((len(prompt) + len(sampled) - 1, 1, 1), number), calls)
        calls.append(call)
    return calls


@pytest.mark.parametrize(
    ("requests", "ids", "mask", "origins"),
    [
        (
            [([1, 2], [3, 4]), ([1, 2, 3, 4], [5, 6])],
            [1, 2, 3, 4, 5, 6],
            [0, 0, 1, 1, 1, 1],
            [0, 0, 0, 1, 1],
        ),  # resumed
        ([([1, 2], [3, 4]), ([1, 2, 3, 4], [5, 6])], [1, 2, 3, 4, 5], [0, 0, 1, 1, 1], [0, 0, 0, 1]),  # truncated
        (  # three turns, and a tool's answer at the end
            [([1], [2]), ([1, 2, 9], [3]), ([1, 2, 9, 3, 9], [4])],
            [1, 2, 9, 3, 9, 4, 9, 9],
            [0, 1, 0, 1, 0, 1, 0, 0],
            [0, 1, 1, 2, 2],
        ),
        ([([1], [2, 3, 4]), ([1, 2, 9], [5])], [1, 2, 9, 5], [0, 1, 0, 1], [0, 0, 1]),  # the turn's end was edited
        ([([1, 2], [3, 7]), ([1, 2], [3, 4])], [1, 2, 3, 4], [0, 0, 1, 1], [1, 1, 1]),  # retried
    ],
)
def test_each_token_keeps_the_routes_and_set_that_it_was_generated_with(requests, ids, mask, origins):
    result = audit(ids, mask, made(*requests))
    assert result.problem is None
    assert result.routes().flatten().tolist() == origins
    sets = SamplingSets.from_lists([[token] * sampled for token, sampled in zip(ids, mask, strict=True)])
    assert result.sampling_sets(len(ids)) == sets
    assert result.top_log_probs(len(ids)) == TopLogProbs(sets, -sets.ids.float())


def test_a_call_that_came_back_without_sets_is_not_taken_for_one_that_kept_everything():
    with pytest.raises(TimError, match="returned 0 sampling sets for 2 tokens"):
        audit([1, 2, 3], [0, 1, 1], [EngineCall([1], [2, 3], 0)]).sampling_sets(3)


def test_routes_for_another_number_of_tokens_are_refused():
    with pytest.raises(TimError, match=r"shaped \[2, 1, 1\] for 5 tokens"):
        EngineCall([1, 2, 3], [4, 5], 0).keep_routes(torch.zeros(2, 1, 1, dtype=torch.int16), [])


def test_a_discarded_attempt_that_began_alike_lends_no_routes():
    kept, discarded, later = EngineCall([1], [2, 3], 0), EngineCall([1], [2, 9], 1), EngineCall([1, 2, 3, 4], [5], 2)
    for index, call in enumerate(calls := [kept, discarded, later]):
        rows = len(call.tokens) - 1
        call.keep_routes(torch.full((rows, 1, 1), call.weight_version), calls[:index])
    assert later.routes().flatten().tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize("changes", [False, True])
def test_forks_share_the_routes_of_their_common_start_where_the_engine_repeats_them(changes):
    calls, prompt = [], []
    for turn in range(20):
        prompt = [*prompt, 1, 2, 3]
        calls.append(call := EngineCall(prompt, [8, 9, 4], 0))
        routes = torch.tensor([*prompt, 8, 9], dtype=torch.int8)[:, None, None] + turn * changes
        call.keep_routes(routes, calls[:-1])
        assert call.routes().equal(routes)
        prompt = [*prompt, 4]  # the answer, with its reasoning dropped
    storages = {part.untyped_storage().data_ptr(): part.untyped_storage() for c in calls for part in c._route_parts}
    assert changes or sum(storage.nbytes() for storage in storages.values()) < 2 * len(prompt)


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(st.integers(0, 2), max_size=6)), min_size=1, max_size=12))
def test_a_chain_holds_its_ids_however_it_was_cut_and_continued(edits):
    rows, chains, ids = [], [], []
    for kept, added in edits:
        ids = ids[:kept] + added
        rows.append(ids)
        chains.append(TokenChain(ids, chains[-3:]))
    for row, chain in zip(rows, chains, strict=True):
        assert chain.whole().tolist() == row
        common = max(n for n in range(min(len(row), len(ids)) + 1) if row[:n] == ids[:n])
        assert chain.common_length(np.array(ids)) == common


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_an_agent_s_calls_take_memory_in_proportion_to_its_tokens(drops_reasoning):
    def held(turns):
        calls, prompt = [], []
        tracemalloc.start()
        for turn in range(turns):
            prompt += range(turn, turn + 320)
            sampled = list(range(1000, 1320))
            calls.append(EngineCall(prompt, sampled, 0, earlier=calls))
            prompt += sampled[100:] if drops_reasoning else sampled
        del prompt
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    hundred, two_hundred = held(100), held(200)
    print(f"{hundred} bytes for 100 turns, and {two_hundred} for 200")
    assert hundred < 8 * 64_000
    assert two_hundred < 2.05 * hundred
