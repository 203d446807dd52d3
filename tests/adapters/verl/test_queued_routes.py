"""When a training worker fetches routes, and when it uses those that it has kept."""

import pytest
import torch
from tensordict import TensorDict
from verl.utils import transferqueue_utils
from verl.utils.transferqueue_utils import BatchMeta

from tim_adapters.verl.actor.queued_routes import QueuedRoutes
from tim_adapters.verl.actor.replicas import Replicas
from tim_plugin.data.routes import RouteLayout

LAYOUT = RouteLayout((0,), 1, experts=100, top_k=1)
RECOMPUTE, UPDATE = True, False


def nested(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


class Queue:
    """Every route is the number of the fetch that it came with."""

    def __init__(self):
        self.fetches = 0
        self.token = 5

    def fetch(self, meta):
        fields = {"input_ids": nested([torch.full((3,), self.token)] * meta.size)}
        if "routed_experts" in meta.field_names:
            self.fetches += 1
            fields["routed_experts"] = nested([torch.full((3, 1, 1), self.fetches)] * meta.size)
        return TensorDict(fields, batch_size=meta.size)


@pytest.fixture
def queue(monkeypatch):
    queue = Queue()
    monkeypatch.setattr(transferqueue_utils, "_meta_to_realdata", queue.fetch)
    queue.worker = QueuedRoutes(LAYOUT, Replicas())
    QueuedRoutes._leave_routes.install(queue.worker)
    return queue


def fetch_used(queue, forward_only, indexes=(7, 8), **options):
    schema = {"input_ids": {}, "routed_experts": {}}
    meta = BatchMeta(list(indexes), ["train"] * len(indexes), schema, extra_info=options)
    assert "routed_experts" not in transferqueue_utils._meta_to_realdata(meta)
    return queue.worker.for_pass(forward_only).read([0, 1]).values().unique().item()


def test_the_update_and_the_reference_under_lora_use_the_routes_of_the_latest_recompute(queue):
    assert fetch_used(queue, RECOMPUTE) == 1
    assert fetch_used(queue, RECOMPUTE) == 2
    assert fetch_used(queue, RECOMPUTE, no_lora_adapter=True) == 2
    assert fetch_used(queue, UPDATE) == 2


def test_an_update_on_other_rows_fetches_its_own(queue):
    assert fetch_used(queue, RECOMPUTE) == 1
    assert fetch_used(queue, UPDATE, indexes=(8, 7)) == 2
    queue.token += 1
    assert fetch_used(queue, UPDATE, indexes=(8, 7)) == 3
    queue.worker.release()
    assert fetch_used(queue, UPDATE, indexes=(8, 7)) == 4
