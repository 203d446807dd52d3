"""Routes between the ranks of a model-parallel group, over real gloo connections. Each rank is a thread."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tim_adapters.verl.actor.replicas import Replicas

ROUTES = torch.arange(24).view(4, 3, 2)
GLOBAL_RANKS = (12, 4, 8)


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def connected(seconds=30):
    """The first is the one with the lowest global rank."""
    store = dist.HashStore()
    ranks = {rank: Replicas() for rank in GLOBAL_RANKS}
    together(*(lambda rank=rank: ranks[rank].connect(store, rank, len(ranks), seconds) for rank in ranks))
    return [ranks[rank] for rank in sorted(ranks)]


def exchange(group, values, keys=(1, 1, 1)):
    first, second, third = group
    calls = lambda: first.send(keys[0], values), lambda: second.receive(keys[1]), lambda: third.receive(keys[2])
    return together(*calls)[1:]


def test_the_others_get_the_first_rank_s_tensor_in_its_own_dtype():
    group = connected()
    assert [rank.sends for rank in group] == [True, False, False]
    for dtype in (torch.uint8, torch.int16, torch.int64):
        for received in exchange(group, ROUTES.to(dtype)):
            torch.testing.assert_close(received, ROUTES.to(dtype))


def test_what_cannot_be_sent_is_left_to_each_rank_and_the_group_goes_on():
    group = connected()
    for values in (None, ROUTES.float(), ROUTES[0]):
        assert exchange(group, values) == [None, None]
    assert exchange(group, ROUTES)[1].equal(ROUTES)


def test_a_rank_that_is_out_of_step_takes_nothing_and_holds_nobody_up():
    group = connected()
    received, refused = exchange(group, ROUTES, keys=(1, 1, 2))
    assert received.equal(ROUTES)
    assert refused is None
    started = time.monotonic()
    for _ in range(3):
        together(lambda: group[0].sends and group[0].send(1, ROUTES), lambda: group[1].receive(1))
    assert time.monotonic() - started < 20  # a wait would last for the whole timeout
    assert not group[0].sends
    assert group[2].receive(1) is None


def test_a_first_rank_that_never_sends_is_waited_for_once():
    first, second, third = connected(seconds=2)
    assert together(lambda: second.receive(1), lambda: third.receive(1)) == [None, None]
    first.send(1, ROUTES)
    assert not first.sends
    assert second.receive(1) is None


def test_a_rank_alone_needs_no_connection():
    rank = Replicas()
    rank.connect(dist.HashStore(), 0, 1)
    assert not rank.sends
    assert rank.receive(1) is None
