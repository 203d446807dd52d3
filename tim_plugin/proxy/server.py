"""Serves the app with uvicorn."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from tim_plugin.errors import TimError

# Far above a client's own, so that the client never sends on a connection that is being closed.
_KEEP_ALIVE_SECONDS = 600
_SHUTDOWN_SECONDS = 10


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except (OSError, OverflowError) as error:
        raise TimError(f"cannot listen on {host} port {port}: {error}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class WebServer(uvicorn.Server):
    """An `embedded` one leaves signals and logging to the process that it runs in."""

    def __init__(self, app: FastAPI, embedded: bool = False) -> None:
        self._embedded = embedded
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        if self._embedded:
            yield
        else:
            with super().capture_signals():
                yield
