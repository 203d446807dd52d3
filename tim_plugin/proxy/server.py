"""Serves the app with uvicorn."""

import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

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
    """It leaves signals and logging to the process that it runs in."""

    def __init__(self, app: ASGIApp) -> None:
        self.signal: int | None = None  # the one that stopped it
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
        """uvicorn's own raises the signal again as serving ends, which is before the sessions are saved."""
        yield

    @contextmanager
    def signals(self) -> Iterator[None]:
        """Meanwhile a signal only ends the serving. A second one waits no longer for the requests in progress."""

        def stop(number: int, _: object) -> None:
            self.force_exit, self.should_exit, self.signal = self.should_exit, True, number

        hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # not under nohup
        before = {each: signal.signal(each, stop) for each in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)
