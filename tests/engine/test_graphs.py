"""What a CPU can show of CUDA graphs: the buckets, the checks, and that the decode step is fit to be captured."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.exact.models import FAMILIES, HYBRIDS, model_of, requests_for, roll
from tim_plugin import TimError, TimWarning, self_test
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


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in HYBRIDS])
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


def graphed(model):
    scheduler = Scheduler(model, routing_replay=True)
    scheduler.runner.graphs = Graphs(scheduler.runner.decode, model.device)
    return scheduler


def assert_rolls_as_without_graphs(scheduler, warning):
    requests = requests_for(4, 8)
    with pytest.warns(TimWarning, match=warning):
        scheduler.run(requests)
    expected = roll(scheduler.model, requests_for(4, 8), routing_replay=True)[0]
    assert [each.trajectory() for each in requests] == expected


def test_what_a_wrong_graph_wrote_into_the_cache_is_written_again(monkeypatch):
    model = model_of("qwen3_moe")

    def wrong(step):
        with model.model.embed_tokens.register_forward_hook(lambda _, args, out: -out):
            return step()

    monkeypatch.setattr(Graphs, "_capture", lambda _, step: lambda: wrong(step))
    assert_rolls_as_without_graphs(graphed(model), "its logits differ")


def test_a_graph_that_damages_the_rest_of_the_cache_ends_the_run(monkeypatch):
    scheduler = graphed(model_of("qwen3_moe"))

    def wild(step):
        for tensor in scheduler.runner.cache.tensors.values():
            tensor.zero_()
        return step()

    monkeypatch.setattr(Graphs, "_capture", lambda _, step: lambda: wild(step))
    with pytest.raises(TimError, match=r"damaged the KV cache.*enforce_eager=true"):
        scheduler.run(requests_for(4, 8))


class FailingCuda:
    """torch.cuda, where the step raises in a capture. Like torch's, `graph` leaves its stream only if that can end."""

    def __init__(self, model, invalidates, monkeypatch):
        self.model, self.invalidates, self.current = model, invalidates, "default"
        for name in ("CUDAGraph", "graph_pool_handle", "Stream"):
            monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: name)
        monkeypatch.setattr(torch.cuda, "stream", self.stream)
        monkeypatch.setattr(torch.cuda, "graph", self.graph)

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def graph(self, graph, pool, stream, mode):
        def fail(*_):
            raise torch.OutOfMemoryError("out of memory")

        before, self.current = self.current, stream
        with self.model.model.layers[1].register_forward_hook(fail):
            yield
        if self.invalidates:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.current = before


def test_decoding_goes_on_after_a_capture_that_ended_in_good_order(monkeypatch):
    cuda = FailingCuda(model_of("qwen3_moe"), False, monkeypatch)
    assert_rolls_as_without_graphs(graphed(cuda.model), "out of memory")
    assert cuda.current == "default"


def test_a_capture_that_cuda_invalidated_ends_the_run_for_good(monkeypatch):
    cuda = FailingCuda(model_of("qwen3_moe"), True, monkeypatch)
    scheduler = graphed(cuda.model)
    for _ in range(2):
        with pytest.raises(TimError, match=r"previous error during capture.*enforce_eager=true"):
            scheduler.run(requests_for(4, 8))
        cuda.invalidates = False
        scheduler.abort()
    assert cuda.current == "default"
