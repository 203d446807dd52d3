"""What a fingerprint asks of a GPU and of the wire at real sizes, in counts."""

import functools
import pickle
from dataclasses import replace

import pytest
import torch

from tests.fixtures import synced
from tests.fixtures.shapes import Shape
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.guard.weights.modules import Traits

LARGE = Shape(151_936, 4096, 1536, 94, 64, 4, 128, experts=128, top_k=8)  # Qwen3-235B-A22B
LAYER = replace(LARGE, layers=1, vocabulary=16)


def packed(count, height, dtype=torch.bfloat16):
    return lambda make: {"experts.gate_up_proj": make(count, height, 4096, dtype=dtype)}.items()


@pytest.mark.parametrize("fused", [True, False])
def test_256_packed_experts_cost_what_4_do(fused):
    few, many = (synced.traffic(packed(count, (1 << 16) // count), False, fused) for count in (4, 256))
    assert few.calls == many.calls
    assert many.moved < 1.1 * few.moved


@pytest.mark.parametrize(
    ("dtype", "fused", "most"),
    [(torch.bfloat16, True, 1.05), (torch.bfloat16, False, 15.1), (torch.float32, False, 9.1)],
)
def test_a_gpu_moves_a_fixed_multiple_of_the_bytes_in_bounded_memory(dtype, fused, most):
    counted = synced.traffic(packed(128, 3072, dtype), False, fused)
    assert counted.moved < most * 128 * 3072 * 4096 * dtype.itemsize
    assert counted.peak < 256e6


@pytest.mark.parametrize(("fused", "calls"), [(True, 1.6), (False, 6)])
def test_experts_that_come_one_by_one_take_few_calls_each_and_leave_the_gpu_together(fused, calls):
    counted = synced.traffic(lambda make: synced.apart(synced.packed(LAYER, make)), False, fused)
    assert counted.calls.total() < calls * 3 * LAYER.experts
    assert counted.reads == 1


def test_experts_that_are_views_take_the_launches_of_their_packed_tensors():
    views = synced.traffic(lambda make: synced.one_by_one(synced.packed(LAYER, make)), False)
    assert views.calls[synced.LAUNCH] == len(synced.packed(LAYER, functools.partial(torch.empty, device="meta")))


def test_vllm_s_maps_of_experts_leave_the_gpu_with_the_sums():
    def weights(make):
        for layer in range(3):
            yield f"{layer}.experts.w2_weight", make(8, 64, 64), Traits(experts=make(128, dtype=torch.int32))

    assert synced.traffic(weights, is_engine=True).reads == 1


def test_each_fingerprint_of_qwen3_235b_is_under_5_mb():
    shape = synced.narrowed(LARGE)
    weights = synced.packed(shape, torch.randn)
    sent = fingerprint(synced.one_by_one(weights))  # the most there can be: float32, and both roundings
    held = synced.taken(synced.shard(weights, shape, 0, 1).items(), is_engine=True)
    assert len(pickle.dumps(sent)) < 5e6 and len(held.to_text()) < 0.5e6
    assert SyncCheck()(sent, held).verified == 1
