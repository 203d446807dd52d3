"""Padding, packing, copies and shards in every combination."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fixtures import synced
from tests.guard.layouts import PREFIX, Layout, attach, engine_rank, padded, weights
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.guard.weights.faults import Kind, Reason
from tim_plugin.guard.weights.fingerprints import of_engine

W13 = f"{PREFIX}.mlp.experts.w13_weight"


@st.composite
def layouts(draw, sizes=(1, 2, 3, 4, 6, 8, 16, 32), most_ranks=32):
    tensor = draw(st.sampled_from([size for size in sizes if size <= most_ranks]))
    groups = draw(st.sampled_from([size for size in (1, 2, 4, 32) if size * tensor <= most_ranks]))
    return Layout(
        tensor=tensor,
        groups=groups,
        copies=draw(st.integers(1, min(3, most_ranks // (tensor * groups)))),
        interleaves_copies=draw(st.booleans()),
        kv_heads=draw(st.sampled_from([heads for heads in (1, 2, 3, 4, 8, 16) if tensor % heads == 0])),
        experts=draw(st.sampled_from([count for count in (4, 32, 96) if count % groups == 0])),
        share=draw(st.sampled_from([1, 2, 3, 4, 8])),
        alignment=draw(st.sampled_from([1, 4, 8])),
        pads_first=draw(st.booleans()),
        sink_fill=draw(st.sampled_from([-math.inf, 0.0, 1.0])),
        sends_packed=draw(st.booleans()),
        is_up_first=draw(st.booleans()),
        turns_experts=draw(st.booleans()),
        declares=draw(st.booleans()),
    )


# Those that the check has to prove: pieces that the blocks tell apart, which the modules describe.
provable = layouts((1, 2, 4, 8), 16).map(
    lambda layout: replace(layout, pads_first=False, declares=True, share=max(layout.share, 2))
)


def sent(layout, version=0):
    tensors = weights(layout, version)
    return fingerprint(tensors if layout.sends_packed else synced.one_by_one(tensors), [torch.bfloat16])


def held(layout, version=0):
    return [of_engine(engine_rank(layout, rank, version)) for rank in range(layout.ranks)]


def check_is_silent(layout):
    check = SyncCheck()
    for version in range(2):
        result = check(sent(layout, version), held(layout, version))
        assert result.faults == []
        assert result.verified + sum(tensor.share for tensor in result.unchecked) == pytest.approx(1)


def check_is_proved_and_then_stale(layout, rank):
    check = SyncCheck()
    old = held(layout)
    result = check(sent(layout), old)
    assert result.unchecked == []
    assert result.verified == 1
    rank %= layout.ranks
    ranks = held(layout, 1)
    ranks[rank] = old[rank]
    result = check(sent(layout, 1), ranks)
    stale = {fault.name: fault for fault in result.faults if fault.kind == Kind.STALE}
    # The last ranks may hold nothing of the vocabulary but padding.
    assert stale.keys() >= old[rank].entries.keys() - {"model.embed_tokens.weight"}
    assert {fault.ranks for fault in stale.values()} == {(rank,)}
    assert {fault.version for fault in stale.values()} == {0}


@settings(deadline=None, max_examples=20)
@given(layouts(most_ranks=8))
def test_no_healthy_layout_raises_an_alarm(layout):
    check_is_silent(layout)


@settings(deadline=None, max_examples=15)
@given(provable, st.integers(0, 15))
def test_a_layout_is_proved_in_full_and_a_rank_that_misses_a_sync_is_named(layout, rank):
    check_is_proved_and_then_stale(layout, rank)


@pytest.mark.sweep
@settings(deadline=None, max_examples=600)
@given(layouts(most_ranks=64))
def test_no_healthy_layout_of_up_to_64_ranks_raises_an_alarm(layout):
    check_is_silent(layout)


@pytest.mark.sweep
@settings(deadline=None, max_examples=400)
@given(provable, st.integers(0, 15), st.integers(0, 99))
def test_one_wrong_value_is_never_verified_and_a_stale_rank_is_named(layout, rank, choice):
    check_is_proved_and_then_stale(layout, rank)
    ranks = [engine_rank(layout, place) for place in range(layout.ranks)]
    parameters = list(ranks[rank % layout.ranks].parameters())
    parameters[choice % len(parameters)].view(-1)[0] += 1
    assert SyncCheck()(sent(layout), [*map(of_engine, ranks)]).verified < 1


def sinks(version):
    return torch.randn(64, generator=torch.Generator().manual_seed(version))


def padded_sinks(version, ranks=8, fill=-math.inf):
    """As DeepSeek-V4's: each rank's share is padded to as many heads as the whole has."""
    return [fingerprint({"attn.attn_sink": padded(share, 0, 64, fill)}) for share in sinks(version).chunk(ranks)]


@pytest.mark.parametrize("ranks", [2, 8, 16])
def test_sinks_that_are_padded_after_the_split_are_verified_until_they_are_stale(ranks):
    check = SyncCheck()
    for version in range(2):
        result = check(fingerprint({"attn.attn_sink": sinks(version)}), padded_sinks(version, ranks))
        assert result.findings == []
        assert result.verified == 1
    [fault] = check(fingerprint({"attn.attn_sink": sinks(2)}), padded_sinks(1, ranks)).faults
    assert fault == (Kind.STALE, "attn.attn_sink", tuple(range(ranks)), 1, None, (), False)


@pytest.mark.parametrize(("ranks", "fill"), [(8, -1234.5), (32, -math.inf)])
def test_an_unknown_padding_or_too_many_ranks_leave_sinks_unverified(ranks, fill):
    result = SyncCheck()(fingerprint({"attn.attn_sink": sinks(0)}), padded_sinks(0, ranks, fill))
    assert result.findings == []
    assert result.unchecked == [("attn.attn_sink", 1, Reason.REORDERED)]


def test_vllm_s_sinks_are_verified_whatever_dummy_weights_have_left_in_their_padding():
    ranks = []
    for share in sinks(0).chunk(8):
        model = torch.nn.Module()
        attention = attach(model, "attn.attn_sink", torch.cat([share, torch.rand(56)]))
        attention.padded_heads = 64
        attention.n_local_heads = 8
        ranks.append(of_engine(model))
    assert SyncCheck()(fingerprint({"attn.attn_sink": sinks(0)}), ranks).verified == 1


def test_padded_sinks_that_are_wrong_from_the_first_sync_are_found():
    ranks = [*padded_sinks(0)[:7], padded_sinks(1)[7]]
    [fault] = SyncCheck()(fingerprint({"attn.attn_sink": sinks(0)}), ranks).faults
    assert fault.kind == Kind.WRONG
    assert fault.ranks == (7,)


@pytest.mark.parametrize(
    ("name", "shape", "is_found"),
    [
        ("mlp.up_proj.weight", (1024, 520), True),
        ("embed_tokens.weight", (512, 8), True),
        ("mlp.up_proj.weight", (32, 8), False),
    ],
)
def test_a_copy_of_zeros_is_found_unless_it_is_small_enough_to_be_padding(name, shape, is_found):
    values = torch.randn(shape).bfloat16()
    result = SyncCheck()(fingerprint({name: values}), [fingerprint({name: values * scale + 0}) for scale in (1, 0)])
    assert [fault.ranks for fault in result.faults] == [(1,)] * is_found
    assert result.verified == 0


@pytest.mark.parametrize("is_up_first", [False, True])
def test_experts_in_another_order_than_their_kernel_takes_are_not_verified(is_up_first):
    layout = Layout(is_up_first=is_up_first)
    engine = engine_rank(layout, 0)
    engine.get_submodule(f"{PREFIX}.mlp.experts").quant_method.load_up_proj_weight_first = not is_up_first
    [unchecked] = SyncCheck()(sent(layout), of_engine(engine)).unchecked
    assert unchecked.name == W13
    assert unchecked.reason == Reason.REORDERED


def test_where_no_module_says_so_either_order_is_verified_but_not_a_change_of_order():
    layout = Layout(is_up_first=True, declares=False)
    check = SyncCheck()
    assert check(sent(layout), held(layout)).verified == 1
    [fault] = check(sent(layout), held(replace(layout, is_up_first=False))).faults
    assert fault.kind == Kind.WRONG
    assert fault.name == W13


def test_experts_on_ranks_that_were_not_read_count_as_unverified():
    layout = Layout(groups=8, experts=32)
    ranks = held(layout)
    assert SyncCheck()(sent(layout), ranks).verified == 1
    result = SyncCheck()(sent(layout), ranks[:1])
    experts = sum(entry.bytes for entry in ranks[0].entries.values() if entry.experts)
    own = sum(entry.bytes for entry in ranks[0].entries.values())
    assert result.findings == []
    assert result.verified == pytest.approx(own / (own + 7 * experts))
    assert {tensor.reason for tensor in result.unchecked} == {Reason.UNREAD}


def test_experts_that_the_engine_balances_are_unverified():
    layout = Layout()
    engine = engine_rank(layout, 0)
    for weight in engine.get_submodule(f"{PREFIX}.mlp.experts").parameters():
        weight.copy_(weight.roll(1, 0))
    assert SyncCheck()(sent(layout), of_engine(engine)).findings
    result = SyncCheck()(sent(layout), of_engine(engine, balances_experts=True))
    assert result.findings == []
    assert {tensor.reason for tensor in result.unchecked} == {Reason.BALANCED}
