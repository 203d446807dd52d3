"""What a CPU can show of CUDA graphs: the buckets, the checks, and that the decode step is fit to be captured."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.exact.models import FAMILIES, model_of, requests_for, roll
from tim_plugin import TimWarning, self_test
from tim_plugin.engine.graphs import Graphs
from tim_plugin.engine.scheduler import Scheduler
from tim_plugin.engine.selftest import enable_graphs


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((str(func), tree_map_only(torch.Tensor, lambda tensor: tensor.shape, args)))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_decode_step_has_static_shapes_and_never_reads_a_value_back(family, monkeypatch):
    _, scheduler = roll(model_of(family), requests_for(3, 4), routing_replay=family in ("mixtral", "granitemoe"))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("read back"))
    traces = []
    for inputs in ([[5, 6], [0, 20], [[1, 0], [1, 2]]], [[90, 3], [31, 2], [[2, 1], [0, 0]]]):
        inputs = list(map(torch.tensor, inputs))
        with torch.no_grad(), Operations() as operations:
            scheduler.runner.decode(*inputs)
        traces.append(operations.seen)
    assert traces[0] == traces[1]
    waits = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "is_nonzero")
    assert not [name for name, _ in traces[0] if any(wait in name for wait in waits)]


def test_padded_buckets_on_reused_buffers_change_no_bit(monkeypatch):
    captured = []
    monkeypatch.setattr(Graphs, "_capture", lambda _, step: captured.append(step) or step)
    model = model_of("qwen3_moe")
    scheduler, requests = Scheduler(model, routing_replay=True), requests_for(7, 24)
    assert enable_graphs(scheduler, self_test(model))
    scheduler.run(requests)
    assert [each.trajectory() for each in requests] == roll(model, requests_for(7, 24), routing_replay=True)[0]
    assert 2 < len(captured) < 10


@pytest.mark.parametrize("fault", ["wrong at once", "ignores its inputs"])
def test_a_graph_that_fails_the_self_test_is_not_used(fault, monkeypatch, recwarn):
    def capture(_, step):
        logits = step() + (fault == "wrong at once")
        return lambda: logits

    monkeypatch.setattr(Graphs, "_capture", capture)
    model = model_of("llama")
    scheduler = Scheduler(model)
    assert not enable_graphs(scheduler, self_test(model)) and scheduler.runner.graphs is None
    assert any(each.category is TimWarning for each in recwarn)
