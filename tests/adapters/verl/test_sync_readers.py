"""What the two sides of a sync hand to its check."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from tests.adapters.verl.configs import composed
from tests.align.models import tiny
from tim_adapters.verl.actor import sync_tap
from tim_adapters.verl.engines import vllm
from tim_adapters.verl.engines.known import sync_scheme
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch
from tim_plugin import SyncCheck
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.guard.weights.fingerprints import of_engine

ROLLOUT = "actor_rollout_ref.rollout"


def scheme_of(engine, quantization):
    settings = {"name": engine, "quantization": quantization, "tensor_model_parallel_size": 1}
    config = composed("+tim=monitor", *(f"{ROLLOUT}.{key}={value}" for key, value in settings.items()))
    return sync_scheme(Launch(config, prepare(config)))


@pytest.mark.parametrize(("device", "is_verified"), [("cpu", True), ("cuda", False)])
def test_the_tap_quantises_as_the_engine_does_if_the_weights_are_on_its_device(monkeypatch, device, is_verified):
    monkeypatch.setattr(sync_tap, "get_device_name", lambda: device)
    weights = list(tiny().state_dict().items())
    backend = SimpleNamespace(get_per_tensor_param=lambda: (weights, None))
    process = SimpleNamespace(worker_dict={"": SimpleNamespace(actor=SimpleNamespace(engine=backend))})
    sync_tap.start(process, "bfloat16", scheme_of("tim", "int4_group"))
    engine = tiny().bfloat16()
    WeightLoader(engine, "int4_group").load(backend.get_per_tensor_param()[0])
    result = SyncCheck(quantized=True)(sync_tap.take_sent(process)[0], of_engine(engine))
    assert result.findings == []
    assert (result.verified == 1) == is_verified


def test_a_scheme_that_is_not_known_is_no_obstacle():
    assert scheme_of("vllm", "fp8").keeps_codes
    assert scheme_of("vllm", "awq") is None


def test_each_of_vllm_s_engine_cores_is_asked_and_a_rank_that_fails_is_named():
    """tests/engines/test_sync_runs.py has the real client."""
    replies = {0: [(True, "a"), (True, "b")], 1: [(True, "c"), (True, "d")]}

    async def call(*_, engine):
        return replies[engine]

    client = SimpleNamespace(core_engines=list(replies), _call_utility_async=call)
    server = SimpleNamespace(engine=SimpleNamespace(engine_core=client))
    assert asyncio.run(vllm._ask_ranks(server)) == list("abcd")
    replies[1][1] = False, repr(torch.OutOfMemoryError())
    with pytest.raises(RuntimeError, match="rank 3"):
        asyncio.run(vllm._ask_ranks(server))
