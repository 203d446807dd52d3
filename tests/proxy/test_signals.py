"""The real command, ended in each way that a process can be."""

import functools
import signal
import socket

import httpx
import pytest

from tests.fixtures.proxy import stand_in
from tests.fixtures.proxy.crashes import crash
from tests.training import captures

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    with stand_in.engine() as url:
        yield url


@pytest.fixture(autouse=True)
def without_nohup():
    """A proxy that inherits an ignored SIGHUP goes on ignoring it."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_after_kill_9_under_load_every_answered_turn_is_there(engine, tmp_path):
    answered, found = crash(functools.partial(stand_in.proxy, engine, tmp_path), kills=1, sessions=8)
    assert found == answered >= 8


@pytest.mark.parametrize("signals", [[signal.SIGHUP], [signal.SIGTERM, signal.SIGINT]])
def test_a_signal_saves_the_sessions_and_a_second_one_waits_for_no_request(engine, tmp_path, signals):
    with stand_in.proxy(engine, tmp_path) as (url, process), socket.socket() as stuck:
        if len(signals) > 1:
            stuck.connect(("127.0.0.1", httpx.URL(url).port))
            stuck.sendall(b"POST /sessions/two/v1/responses HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n")
        httpx.post(f"{url}/sessions/one/v1/responses", json={"input": "sum"}, timeout=60).raise_for_status()
        records = httpx.get(f"{url}/sessions/one/trajectories", timeout=60).json()
        for each in signals:
            process.send_signal(each)
        process.wait(120)
    assert captures(tmp_path) == records != []
