"""The HTTP client for a running vLLM or SGLang server."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json, to_json

from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import TimError
from tim_plugin.remote.protocol import Answer, Protocol, Query, base_url
from tim_plugin.remote.vllm_images import VllmImages

_CONNECT_SECONDS = 30.0
# Below the five seconds after which both engines close an idle connection.
_KEEP_ALIVE_SECONDS = 3.0
_LISTING = aiohttp.ClientTimeout(_CONNECT_SECONDS)
_COMPLETION = aiohttp.ClientTimeout(None, sock_connect=_CONNECT_SECONDS)


class Refused(TimError):
    """The server found fault with the request itself."""


class Unavailable(TimError):
    """The server is down or busy, which may pass."""


class Client:
    """`connect` it first. The caller bounds the time that a completion takes.

    Requests past `max_connections` wait for one; 0 is no limit.
    """

    protocol: Protocol

    def __init__(self, url: str, key: str | None = None, max_connections: int = 0) -> None:
        self.url = base_url(url)
        self._headers = [("host", urlsplit(self.url).netloc), ("content-type", "application/json")]
        self._headers += [("authorization", f"Bearer {key}")] if key else []
        self._max_connections = max_connections
        self._session: aiohttp.ClientSession | None = None
        self._vllm_images = VllmImages(self._call)

    async def connect(self) -> "Client":
        self.protocol = Protocol(self.url, await self._call("/v1/models", None))
        return self

    async def complete(self, query: Query, layout: RouteLayout | None) -> Answer:
        body = self.protocol.body(query, layout)
        if query.images and self.protocol.engine == "vllm":
            return self.protocol.read(await self._vllm_images.complete(query, body), query, layout)
        return self.protocol.read(await self._call(self.protocol.path, body), query, layout)

    async def close(self) -> None:
        """Call this before the event loop ends. A later call opens new connections."""
        if session := self._session:
            self._session = None
            await session.close()

    async def _call(self, path: str, body: object) -> Any:
        try:
            status, content = await self._exchange(path, to_json(body) if body else b"")
        except ConnectionError as error:
            raise Unavailable(f"no answer from {self.url}{path}: {error}. Is the server up at that address?") from None
        if status != 200:
            kind: type[TimError]
            if status == 400:
                kind = Refused
            elif status in (429, 502, 503):
                kind = Unavailable
            else:
                kind = TimError
            raise kind(f"{self.url}{path} answered {status}: {content[:500].decode(errors='replace')}")
        try:
            return from_json(content)
        except ValueError as error:
            raise TimError(f"no JSON from {self.url}{path}: {error}") from None

    async def _exchange(self, path: str, data: bytes) -> tuple[int, bytes]:
        """Sends a POST if there is `data`. Raises ConnectionError."""
        method, timeout = ("POST", _COMPLETION) if data else ("GET", _LISTING)
        try:
            asked = self._opened().request(method, self.url + path, data=data, timeout=timeout, allow_redirects=False)
            async with asked as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise ConnectionError(f"{type(error).__name__}: {error}") from None

    def _opened(self) -> aiohttp.ClientSession:
        """A session belongs to the event loop that it is made in."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=self._max_connections, keepalive_timeout=_KEEP_ALIVE_SECONDS),
                headers=self._headers,
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("accept-encoding",),
            )
        return self._session
