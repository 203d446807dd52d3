"""What `make gpu` leaves out: the other families, and pipeline stages on two devices."""

import pytest
import torch

from tests.exact.models import FAMILIES, HYBRIDS, model_of, requests_for, roll, rollout_log_probs, trainer_log_probs
from tim_plugin import self_test
from tim_plugin.engine.scheduler import Scheduler
from tim_plugin.engine.selftest import enable_graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_equals_the_trainer_with_and_without_graphs(family, dtype):
    model = model_of(family, dtype, device="cuda")
    trajectories, _ = roll(model, requests_for(40, 100), max_step_tokens=97, cache_tokens=1024)
    for layout in ("packed", "left-padded", 3):
        assert torch.equal(rollout_log_probs(trajectories), trainer_log_probs(model, trajectories, layout))
    if family in HYBRIDS:  # the built-in engine decodes them without graphs
        return
    scheduler, requests = Scheduler(model), requests_for(40, 100)
    assert enable_graphs(scheduler, self_test(model))
    scheduler.run(requests)
    assert scheduler.runner.graphs.failure is None
    assert [request.trajectory() for request in requests] == trajectories


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_stages_give_the_bits_of_one():
    whole, split = (model_of("qwen3_moe", torch.bfloat16, device=device) for device in ("cuda", "cpu"))
    expected, _ = roll(whole, requests_for(12, 30), routing_replay=True)
    assert roll(split, requests_for(12, 30), routing_replay=True, stages=["cuda:0", "cuda:1"])[0] == expected
