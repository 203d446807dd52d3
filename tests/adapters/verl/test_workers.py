import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from verl.single_controller.base import Worker
from verl.utils import device

from tests.launcher import environment, launch
from tim_adapters.verl import workers

NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


class Devices(threading.local):
    """As in CUDA, each thread starts on device 0."""

    current = 0

    def set_device(self, index):
        self.current = index


@pytest.mark.parametrize(
    ("kind", "sees_all", "expected"), [(Worker, True, 3), (Worker, False, 0), (object, True, 0)], ids=str
)
def test_a_call_runs_on_the_workers_own_device_when_ray_leaves_all_visible(kind, sees_all, expected, monkeypatch):
    devices, process = Devices(), object.__new__(kind)
    monkeypatch.setattr(device, "get_torch_device", lambda: devices)
    monkeypatch.setattr(workers.ray, "get", lambda futures, timeout: [each.result() for each in futures])
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv(NOSET, "1" if sees_all else "")
    with ThreadPoolExecutor(1) as thread:
        call = SimpleNamespace(remote=lambda function, *args: thread.submit(function, process, *args))
        found = workers.call_each([SimpleNamespace(__ray_call__=call)], lambda own, x: (own, x, devices.current), 7)
    assert found == [(process, 7, expected)]


DEEP_CALL = """
import ray
from tim_adapters.verl import workers
from tim_adapters.verl.cpu.cluster import keep_to_loopback

@ray.remote
class Actor:
    async def serve(self): ...

def descend(actor, depth):
    found = []
    [0].sort(key=lambda _: found.append(descend(actor, depth - 1) + 1 if depth else 0))  # 4 KB of C stack a level
    return found[0]

keep_to_loopback()
ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
print(workers.call_each([Actor.remote()] * 3, descend, 200, seconds=200))
"""


@pytest.mark.slow
def test_a_call_into_an_async_actor_may_use_more_stack_than_ray_s_fiber_has(tmp_path):
    assert "[200, 200, 200]" in launch([sys.executable, "-c", DEEP_CALL], tmp_path, environment(tmp_path))
