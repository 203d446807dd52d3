"""The order of veRL's own calls in a repair. The actors are plain objects here; tests/engines has whole runs."""

from types import SimpleNamespace

import pytest
import torch
from verl.checkpoint_engine import CheckpointEngineManager, base
from verl.utils.tracking import Tracking

from tests.adapters.verl.test_guard import calls, guarded  # noqa: F401
from tim_adapters.verl import workers
from tim_adapters.verl.engines.vllm import Vllm
from tim_adapters.verl.trainer import deltas
from tim_adapters.verl.trainer.dashboards import Dashboards
from tim_plugin.errors import BrokenJobError
from tim_plugin.guard.weights.fingerprints import of_engine


class Cluster:
    """veRL's real manager, with one replica and one training worker. The first delivery of version 1 is lost."""

    def __init__(self, backend, monkeypatch):
        self.events = []
        self.failing = []
        self.trainer = torch.nn.Linear(8, 8)
        self.engine = torch.nn.Linear(8, 8)
        self._backend = SimpleNamespace(get_per_tensor_param=lambda: (self.trainer.state_dict().items(), None))
        process = SimpleNamespace(worker_dict={"": SimpleNamespace(actor=SimpleNamespace(engine=self._backend))})
        names = ("sleep", "abort_all_requests", "resume_generation", "clear_kv_cache", "release_kv_cache")
        methods = {name: self._method(name) for name in (*names, "resume_kv_cache")}
        replica = SimpleNamespace(replica_rank=0, server_handle=None, workers=[], **methods)
        idle = {"world_size": 1, "execute_checkpoint_engine": lambda _: []}
        self.manager = object.__new__(CheckpointEngineManager)
        vars(self.manager).update(backend=backend, replicas=[replica], build_process_group=lambda _: None)
        self.manager.actor_wg = SimpleNamespace(workers=[process], update_weights=self._send, **idle)
        receivers = SimpleNamespace(update_weights=lambda **_: [], **idle)
        monkeypatch.setattr(base, "RayWorkerGroup", lambda **_: receivers)
        monkeypatch.setattr("ray.get", list)
        monkeypatch.setattr(
            Vllm, "read_weights", lambda *_: self._note("read") or {"engine 0": [of_engine(self.engine)]}
        )

    def _note(self, event):
        self.events.append(event)
        if self.failing[:1] == [event] and "read" in self.events:
            raise RuntimeError(self.failing.pop(0))

    def _method(self, name):
        async def method(**_):
            self._note(name)

        return method

    def _send(self, global_steps, mode):
        self._note("send")
        weights = dict(self._backend.get_per_tensor_param()[0])
        if self.events.count("send") > 1:
            self.engine.load_state_dict(weights)
        return []


@pytest.fixture
def start(guarded, calls, monkeypatch):  # noqa: F811
    def start(backend):
        hooks = guarded("++tim.repair=true")
        return Cluster(backend, monkeypatch), hooks._guard

    return start


def test_engines_with_devices_of_their_own_sample_nothing_until_the_second_check(start):
    cluster, guard = start("nccl")
    cluster.manager.update_weights(1)
    sync = ["abort_all_requests", "release_kv_cache", "send", "resume_kv_cache", "read"]
    assert cluster.events == [*sync, *sync, "clear_kv_cache", "resume_generation"]
    assert guard.end_step()["tim/guard/repairs"] == 1


@pytest.mark.parametrize(
    ("failing", "between"),
    [
        ([], ["sleep", "send"]),
        (["sleep"], ["sleep", "sleep", "send"]),
        (["sleep"] * 3, ["sleep"] * 3 + ["send"]),
        (["send"], ["sleep", "send"] * 2),
    ],
)
def test_a_colocated_engine_sleeps_first_and_is_never_left_asleep(start, failing, between):
    cluster, guard = start("naive")
    cluster.failing = list(failing)
    cluster.manager.update_weights(1)
    assert cluster.events == ["send", "read", *between, "read", "clear_kv_cache"]
    metrics = guard.end_step()
    assert metrics["tim/guard/repairs"] == 1
    assert metrics["tim/guard/errors"] == len(failing)


def test_a_sync_that_can_no_longer_be_made_ends_the_run_with_the_reason(start):
    cluster, _ = start("naive")
    cluster.failing = ["send"] * 3
    with pytest.raises(BrokenJobError, match="own sync keeps failing"):
        cluster.manager.update_weights(1)


@pytest.fixture
def plain_ranks(monkeypatch):
    def errors_of(ranks, function):
        errors = {}
        for number, rank in ranks.items():
            try:
                function(rank)
            except Exception as error:
                errors[number] = error
        return errors

    monkeypatch.setattr(workers, "errors_of", errors_of)


def test_a_change_that_fails_on_one_rank_is_undone_on_all(plain_ranks):
    ranks = [{"divisor": 1}, {"divisor": 0}]
    with pytest.raises(ZeroDivisionError):
        workers.on_all_or_none(ranks, lambda rank: rank.update(on=1 / rank["divisor"]), lambda rank: rank.pop("on", 0))
    assert ranks == [{"divisor": 1}, {"divisor": 0}]
    with pytest.raises(BrokenJobError, match="rank 1"):
        workers.on_all_or_none(ranks, lambda rank: 1 / rank["divisor"], lambda rank: 1 / rank["divisor"])


@pytest.mark.parametrize(("gather", "always", "checked"), [(1, False, 1), (20, True, 1), (20, False, 0.05)])
def test_checks_of_deltas_take_a_hundredth_of_the_run_at_most(monkeypatch, gather, always, checked):
    now = 0.0
    monkeypatch.setattr(deltas, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(workers, "on_all_or_none", lambda *_: None)
    checks = deltas.DeltaChecks(always)
    manager = SimpleNamespace(actor_wg=SimpleNamespace(workers=[]))
    count = 0
    for _ in range(1000):
        is_checked = checks.prepare(manager)
        count += is_checked
        checks.note(5 + gather * is_checked, is_checked)
        now += 100
    assert count / 1000 == pytest.approx(checked, abs=0.003)


def test_the_dashboards_do_not_keep_verl_s_logger_from_closing(tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "metrics.jsonl"))
    tracking = Tracking("project", "experiment", ["file"])
    file = tracking.logger["file"].fp
    dashboards = Dashboards()
    dashboards.connect(tracking)
    dashboards.log({"tim/guard/status": 2.0}, 1)
    del tracking
    assert file.closed
    assert "tim/guard/status" in (tmp_path / "metrics.jsonl").read_text()
