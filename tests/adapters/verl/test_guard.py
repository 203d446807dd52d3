import asyncio
from types import SimpleNamespace

import pytest
import torch
from verl import DataProto
from verl.checkpoint_engine import CheckpointEngineManager
from verl.trainer.ppo import rollout_corr_helper

from tests.adapters.verl.configs import composed
from tim_adapters.verl import workers
from tim_adapters.verl.engines.held import read_servers
from tim_adapters.verl.engines.vllm import Vllm
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch
from tim_adapters.verl.settings.run_info import read_run_info
from tim_adapters.verl.trainer.guard import GuardHooks
from tim_plugin import SyncCheck, TimError, fingerprint
from tim_plugin.data.record import RecordWriter
from tim_plugin.guard.alarms import Guard
from tim_plugin.guard.weights.fingerprints import of_engine

ROLLOUT = "actor_rollout_ref.rollout"


@pytest.fixture
def guarded(monkeypatch, tmp_path):
    """Builds a guard, and takes its patches off veRL afterwards."""
    for owner, name in (
        (CheckpointEngineManager, "update_weights"),
        (rollout_corr_helper, "compute_rollout_correction_and_rejection_mask"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))

    def guarded(*overrides):
        config = composed("+tim=monitor", *overrides)
        launch = Launch(config, prepare(config))
        return GuardHooks(launch, Guard(launch.tim.guard == "stop", read_run_info(launch), None, RecordWriter(None)))

    return guarded


def test_verls_own_filter_raises_the_alarm_when_it_discards_most_rows(guarded):
    guard, rollout = guarded(f"{ROLLOUT}.name=vllm", "++tim.guard=stop"), torch.full((20, 4), -2.0)

    def filter_rows(count):
        old = rollout + (torch.arange(20) < count)[:, None]
        tensors = {"old_log_probs": old, "rollout_log_probs": rollout, "response_mask": torch.ones(20, 4)}
        settings = {"rollout_rs": "seq_mean_k3", "rollout_rs_threshold": 0.01}
        rollout_corr_helper.compute_rollout_correction_and_add_to_batch(DataProto.from_dict(tensors), settings)
        guard.check_filter()

    filter_rows(5)
    with pytest.raises(TimError, match=r"rollout_rs discards 65% of the batch's rows"):
        filter_rows(13)


def test_syncs_that_cannot_be_checked_are_announced_or_refused(guarded):
    unknown = f"{ROLLOUT}.name=trtllm"
    assert "but not weight syncs: it cannot read the weights" in guarded(unknown).summary()
    assert "NOT of syncs" in guarded(unknown, "++tim.repair=true").repair_summary()
    with pytest.raises(TimError, match="stop has to check each weight sync"):
        guarded(unknown, "++tim.guard=stop")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engines_are_left_alone_with_no_guard(engine):
    for mode, expected in (("warn", True), ("none", False)):
        config = composed("+tim=monitor", f"{ROLLOUT}.name={engine}", f"++tim.guard={mode}")
        prepare(config)
        assert ("vllm_worker" in str(config) or "TIM_SGLANG" in str(config)) == expected


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype=fp8", (0, "fp8 KV cache")),
        ("trainer.v1.trainer_mode=colocate_async", (None, None)),
    ],
)
def test_what_is_configured_is_passed_on_as_fact(override, expected):
    config = composed("+tim=monitor", override)
    facts = read_run_info(Launch(config, prepare(config)))
    assert (facts.max_lag, facts.quantization, facts.top_k) == (*expected, 0)


@pytest.fixture
def calls(monkeypatch):
    """The actors are plain objects here. tests/runs has whole runs."""
    calls = []

    def call_each(actors, function, *args, seconds):
        calls.append((function.__name__, len(actors)))
        return [function(each, *args) for each in actors]

    monkeypatch.setattr(workers, "call_each", call_each)
    return calls


@pytest.fixture
def syncing(monkeypatch, calls):
    """A manager, what its trainer sends, and what its engine has received."""
    model, received = torch.nn.Linear(4, 4), []
    weights = list(model.state_dict().items())
    backend = SimpleNamespace(get_per_tensor_param=lambda: (weights, None))
    process = SimpleNamespace(worker_dict={"": SimpleNamespace(actor=SimpleNamespace(engine=backend))})
    manager = SimpleNamespace(
        replicas=[SimpleNamespace(replica_rank=0, server_handle=model)],
        actor_wg=SimpleNamespace(workers=[process]),
        backend="naive",
    )
    monkeypatch.setattr(Vllm, "read_weights", lambda _, servers, __: {name: [of_engine(model)] for name in servers})
    monkeypatch.setattr(
        CheckpointEngineManager,
        "update_weights",
        lambda _, global_steps: received.extend(backend.get_per_tensor_param()[0]),
    )
    return manager, weights, received


def test_a_sync_takes_one_call_to_the_trainer_and_counts_nothing_that_was_sent_before(guarded, syncing, calls):
    (manager, weights, _), hooks = syncing, guarded()

    def verified(version):
        CheckpointEngineManager.update_weights(manager, version)
        return hooks._guard.end_step()["tim/guard/sync_verified_ratio"]

    assert verified(0) == verified(1) == 1
    assert [name for name, _ in calls] == ["start", "take_sent", "take_sent"]
    bias = weights.pop()
    assert verified(2) == 0.8
    weights.append(bias)
    with hooks.unwatched():
        CheckpointEngineManager.update_weights(manager, 2)
    weights.pop()
    assert verified(3) == 0.8


def test_a_read_that_keeps_failing_is_tried_ever_less_often_and_the_tap_does_not_grow(guarded, syncing, monkeypatch):
    (manager, _, _), hooks = syncing, guarded()
    read, tried, is_broken = Vllm.read_weights, [], True

    def read_weights(*args):
        tried.append(version)
        if is_broken:
            raise RuntimeError("the engine is busy")
        return read(*args)

    monkeypatch.setattr(Vllm, "read_weights", read_weights)
    verified = {}
    for version in range(1, 36):
        is_broken = version <= 20
        CheckpointEngineManager.update_weights(manager, version)
        verified[version] = hooks._guard.end_step()["tim/guard/sync_verified_ratio"]
        if version == 31:
            assert manager.actor_wg.workers[0].tim_tap._sent is None
    assert tried == [1, 2, 4, 8, 16, 32, 33, 34, 35]
    assert [version for version, share in verified.items() if share] == [32, 33, 34, 35]


def test_replicas_that_hold_the_same_send_one_answer(calls, monkeypatch):
    monkeypatch.setattr(workers, "in_server_loop", lambda server, ask: ask(server))
    right, wrong = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    servers = [SimpleNamespace(ranks=[right, last]) for last in (right, wrong, right, right)]
    held = read_servers(servers, lambda server: [of_engine(rank).to_text() for rank in server.ranks])
    assert [count for _, count in calls] == [4, 2]
    assert [bool(SyncCheck()(fingerprint(right), ranks).findings) for ranks in held] == [False, True, False, False]


def test_a_tensor_that_cannot_be_checksummed_still_reaches_the_engine_and_is_not_called_verified(
    guarded, syncing, capsys
):
    (manager, weights, received), guard = syncing, guarded()._guard
    CheckpointEngineManager.update_weights(manager, 0)
    assert guard.end_step()["tim/guard/sync_verified_ratio"] == 1
    weights.insert(0, ("sparse", torch.eye(2).to_sparse()))
    CheckpointEngineManager.update_weights(manager, 1)
    metrics = guard.end_step()
    assert len(received) == 5 and (metrics["tim/guard/errors"], metrics["tim/guard/sync_verified_ratio"]) == (1, 0)
    assert "so a weight sync is not checked" in capsys.readouterr().err
    stopping = guarded("++tim.guard=stop")
    CheckpointEngineManager.update_weights(manager, 2)
    with pytest.raises(TimError, match="has to check each weight sync, and could not"):
        stopping.require_checked_syncs()


def test_a_sync_can_be_awaited_or_called_as_without_the_guard(guarded):
    """The fully-async trainer awaits it, and the one-step-off trainer calls it from inside an event loop."""
    guarded()
    versions = []
    senders = SimpleNamespace(update_weights=lambda global_steps, mode: versions.append(global_steps) or [])
    manager = SimpleNamespace(replicas=[], backend="naive", actor_wg=senders)

    def call(version):
        return CheckpointEngineManager.update_weights(manager, version)

    async def in_a_loop():
        return [await CheckpointEngineManager.update_weights(manager, 1), call(2)]

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("ray.get", list)
        assert [*asyncio.run(in_a_loop()), call(3)] == [{}, {}, {}] and versions == [1, 2, 3]
