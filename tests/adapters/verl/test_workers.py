import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from verl.single_controller.base import Worker
from verl.utils import device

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
