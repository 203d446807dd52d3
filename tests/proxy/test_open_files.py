"""The proxy under Linux's usual limit of 1,024 open files."""

import asyncio
import http.client
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from starlette.responses import Response

from tests.fixtures.proxy import stand_in
from tests.fixtures.proxy.crowd import crowd
from tests.proxy.scripted import served
from tim_plugin import TimError
from tim_plugin.proxy import open_files, server


@pytest.mark.slow
@pytest.mark.parametrize("hard", [4096, 1024])
def test_1024_sessions_at_once_are_all_answered(hard, tmp_path, capfd):
    # Under the higher limit the engine answers none until it has all. Under the lower, some have to wait.
    with (
        stand_in.engine(batch=1024 if hard > 1024 else 1, seconds=0.2) as engine,
        stand_in.proxy(engine, tmp_path, open_files=(1024, hard)) as (url, process),
    ):
        assert asyncio.run(crowd(url)) == (1024, 0)
        assert psutil.Process(process.pid).rlimit(resource.RLIMIT_NOFILE) == (hard, hard)
    assert "Traceback" not in capfd.readouterr().err


def test_clients_past_the_limit_wait_and_idle_ones_do_not_shut_them_out(monkeypatch):
    running, counts = set(), []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            running.add(scope["client"])
            counts.append(len(running))
            await asyncio.sleep(0.05)
            running.remove(scope["client"])
            await Response()(scope, receive, send)

    def ask(connection):
        connection.request("GET", "/")
        return connection.getresponse().status

    monkeypatch.setattr(server, "max_connections", lambda: 4)
    with served(app) as url, ThreadPoolExecutor(16) as pool:
        connections = [http.client.HTTPConnection(url.removeprefix("http://"), timeout=20) for _ in range(16)]
        assert [ask(connection) for connection in connections[:4]] == [200] * 4
        assert list(pool.map(ask, connections[4:])) == [200] * 12
        for connection in connections:
            connection.close()
    assert 1 < max(counts) <= 4


def test_a_limit_too_low_to_serve_anyone_is_named(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    with pytest.raises(TimError, match="limit of open files is 64"):
        open_files.max_connections()
