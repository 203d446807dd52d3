"""The sync check on layers with more experts than expert groups, and on replicas that share a comparison."""

import functools
import pickle
import re

import pytest
import torch

from tests.fixtures import synced
from tests.fixtures.shapes import Shape
from tests.guard.test_sync import healthy, weights
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.guard.weights import sync
from tim_plugin.guard.weights.fingerprints import of_engine
from tim_plugin.guard.weights.replicas import ReplicaChecks

SHAPE = Shape(32, 48, 32, 1, 4, 2, 16, experts=64)
# Tensor-parallel ranks, expert-parallel groups of those, and copies of the whole.
LAYOUTS = [(1, 1, 1), (4, 1, 1), (1, 4, 1), (1, 32, 1), (2, 4, 1), (2, 1, 2), (1, 1, 2)]


@functools.cache
def experts(version=0):
    torch.manual_seed(version)
    return {name: values for name, values in synced.packed(SHAPE, torch.randn).items() if "experts" in name}


def engine(layout, version=0):
    """A module for each rank, with vLLM's map of its experts."""
    (split, groups, copies), ranks = layout, []
    for rank in range(split * groups * copies):
        module, ours = torch.nn.Module(), torch.arange(SHAPE.experts).chunk(groups)[rank // split % groups]
        module._expert_map = torch.full((SHAPE.experts,), -1).index_put((ours,), torch.arange(len(ours)))
        for name, values in synced.shard(experts(version), SHAPE, rank % split, split).items():
            module.register_parameter(name.rpartition(".")[2], torch.nn.Parameter(values[ours], requires_grad=False))
        ranks.append(module)
    return ranks


def read(module):
    for name in ("experts", "mlp", "0", "layers"):
        module = torch.nn.ModuleDict({name: module})
    return pickle.loads(pickle.dumps(of_engine(module)))


def judged(ranks, check=None, version=0, form=synced.one_by_one):
    sent = pickle.loads(pickle.dumps(fingerprint(form(experts(version)))))
    result = (check or SyncCheck())(sent, [*map(read, ranks)])
    return result.verified, " ".join(finding.evidence for finding in result.findings)


@pytest.mark.parametrize("layout", [*LAYOUTS, (2, 32, 1)])
def test_each_layout_is_verified(layout):
    assert judged(engine(layout)) == (1, "")


@pytest.mark.parametrize("layout", LAYOUTS[:5])
def test_experts_that_are_sent_packed_are_verified(layout):
    assert judged(engine(layout), form=dict) == (1, "")


@pytest.mark.parametrize("name", ["w13_weight", "w2_weight"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_wrong_bit_is_put_down_to_its_expert_and_rank(layout, name):
    ranks = engine(layout)
    getattr(ranks[-1], name).view(torch.int16)[-2, 3, 5] ^= -(1 << 15)
    assert f"in layers.0.mlp.experts.62.{name} on rank {len(ranks) - 1}." in judged(ranks)[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts_of_one_group_that_trade_places_are_found(layout):
    ranks = engine(layout)
    for rank in ranks:
        rank.w2_weight[[0, 1]] = rank.w2_weight[[1, 0]]
    assert "those sent in layers.0.mlp.experts.0.w2_weight on " in judged(ranks)[1]


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(("layout", "named"), [((4, 1, 1), "6."), ((2, 4, 1), "6."), ((2, 1, 2), "6.")])
def test_one_expert_s_shards_on_the_wrong_ranks_are_found_at_the_first_sync(layout, named, is_turned):
    first, second, *_ = ranks = engine(layout)
    first.w2_weight[6], second.w2_weight[6] = second.w2_weight[6].clone(), first.w2_weight[6].clone()
    for rank in ranks if is_turned else ():
        rank.w2_weight.data = rank.w2_weight.mT
    assert f"experts.{'' if is_turned else named}w2_weight on rank 0 and rank 1." in judged(ranks)[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_one_expert_that_trade_places_are_not_proved(layout):
    ranks = engine(layout)
    ranks[0].w13_weight[1, [0, 1]] = ranks[0].w13_weight[1, [1, 0]]
    assert judged(ranks)[0] < 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_that_misses_a_sync_is_named(layout):
    check, old = SyncCheck(), engine(layout)
    judged(old, check)
    _, evidence = judged([*engine(layout, 1)[:-1], old[-1]], check, 1)
    assert re.search(rf"still holds version 0 of \S+ on rank {len(old) - 1},", evidence)


def test_quantised_experts_that_stand_still_are_found():
    check, [module] = SyncCheck(quantized=True), engine((1, 1, 1))
    module.w2_weight.round_(), module.w13_weight.round_()
    assert judged([module], check) == (0, "")
    assert re.search(r"transformed copy of .* since version 0", judged([module], check, 1)[1])


def test_replicas_are_compared_once_until_they_part_and_then_each_keeps_its_history(monkeypatch):
    compared, pair_up = [], sync.pair_up
    monkeypatch.setattr(sync, "pair_up", lambda *args: compared.append(1) or pair_up(*args))
    states = [[fingerprint(healthy(version, rank)) for rank in (0, 1)] for version in range(4)]
    checks = ReplicaChecks(quantized=False)

    def follow(version, **held):
        compared.clear()
        results = checks(fingerprint(weights(version)), {name: states[each] for name, each in held.items()}, version)
        faults = {
            name: each.findings[0].evidence.split(", ")[1][:23] for name, each in results.items() if each.findings
        }
        return len(compared), faults

    assert follow(0, a=0, b=0, c=0) == follow(1, a=1, b=1, c=1) == (1, {})
    assert follow(2, a=2, b=1) == (2, {"b": "b still holds version 1"})
    assert follow(3, a=2, b=3, c=2) == (3, {"a": "a still holds version 2", "c": "c holds values that dif"})
