"""Serves the app with uvicorn."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tim_plugin.errors import TimError
from tim_plugin.proxy.errors import warn_once
from tim_plugin.proxy.open_files import max_connections

# Far above a client's own, so that the client never sends on a connection that is being closed.
_KEEP_ALIVE_SECONDS = 600
_SHUTDOWN_SECONDS = 10
# The kernel lowers this to its own limit, net.core.somaxconn.
_BACKLOG = 65535
# How often a full server looks for room.
_POLL_SECONDS = 0.01


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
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
    """It leaves signals and logging to the process that it runs in.

    It accepts only as many connections as the limit of open files allows. Others wait in the kernel's queue.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.signal: int | None = None  # the one that stopped it
        self.max_connections = max_connections()
        self._app = app
        self._accepting: list[asyncio.Task[None]] = []
        config = uvicorn.Config(
            self._respond,
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # asyncio's own server would accept until no file is left
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            room = self.max_connections - len(self.server_state.connections)
            if room <= 0:
                advice = "Further clients wait their turn. To serve more, raise the hard limit of open files"
                warn_once("connections", f"{self.max_connections} connections are open. {advice}.")
                await asyncio.sleep(_POLL_SECONDS)
                continue
            accepted: list[socket.socket] = []
            try:
                accepted.append((await loop.sock_accept(listener))[0])
                while len(accepted) < room:
                    accepted.append(listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError as error:
                warn_once("accept", f"A connection was not accepted: {error.strerror}. Clients wait their turn.")
                await asyncio.sleep(_POLL_SECONDS)
            connecting = [loop.connect_accepted_socket(self._protocol, connection) for connection in accepted]
            await asyncio.gather(*connecting, return_exceptions=True)  # a client may have left already

    def _protocol(self) -> asyncio.Protocol:
        arguments = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        return self.config.http_protocol_class(**arguments)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Keeps at most half of the connections alive, so that idle clients cannot shut out those that wait."""

        async def send_closing(message: Message) -> None:
            is_crowded = len(self.server_state.connections) > self.max_connections // 2
            if is_crowded and message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        await self._app(scope, receive, send_closing)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again as serving ends, which is before the sessions are saved."""
        yield

    @contextmanager
    def signals(self) -> Iterator[None]:
        """Meanwhile a signal only ends the serving. A second one waits no longer for the requests in progress."""

        def stop(number: int, _: object) -> None:
            self.force_exit = self.should_exit
            self.should_exit = True
            self.signal = number

        hang_up = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []  # not under nohup
        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
