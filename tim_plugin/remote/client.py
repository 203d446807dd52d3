"""The HTTP client for a running vLLM or SGLang server."""

import functools
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic_core import from_json, to_json

from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import TimError
from tim_plugin.remote.protocol import Answer, Protocol, Query, base_url
from tim_plugin.remote.vllm_images import VllmImages

CONNECT_SECONDS = 30.0
# Below the five seconds after which both engines close an idle connection.
KEEP_ALIVE_SECONDS = 3.0
_parsed = functools.cache(httpx.URL)


class Refused(TimError):
    """The server found fault with the request itself."""


class Unavailable(TimError):
    """The server is down or busy, which may pass."""


class Client:
    """`connect` it first. The caller bounds the time that a completion takes."""

    protocol: Protocol

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = base_url(url)
        self._headers = [("host", urlsplit(self.url).netloc), ("content-type", "application/json")]
        self._headers += [("authorization", f"Bearer {key}")] if key else []
        self._tls = httpx.create_ssl_context()
        # One connection each. httpx's own pool scans all its connections for every request.
        self._idle: list[httpx.AsyncHTTPTransport] = []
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
        """Before the event loop ends. A later call opens new connections."""
        while self._idle:
            await self._idle.pop().aclose()

    async def _call(self, path: str, body: object) -> Any:
        try:
            status, content = await self._exchange(path, to_json(body) if body else b"")
        except ConnectionError as error:
            raise Unavailable(f"no answer from {self.url}{path}: {error}. Is the server up at that address?") from None
        if status != 200:
            kind = Refused if status == 400 else Unavailable if status in (429, 502, 503) else TimError
            raise kind(f"{self.url}{path} answered {status}: {content[:500].decode(errors='replace')}")
        try:
            return from_json(content)
        except ValueError as error:
            raise TimError(f"no JSON from {self.url}{path}: {error}") from None

    async def _exchange(self, path: str, data: bytes) -> tuple[int, bytes]:
        """A POST if there is `data`. Raises ConnectionError."""
        limits = httpx.Limits(keepalive_expiry=KEEP_ALIVE_SECONDS)
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(verify=self._tls, limits=limits)
        timeout = {"connect": CONNECT_SECONDS, "read": None if data else CONNECT_SECONDS}
        try:
            # Given as a stream, the body spares httpx a third of its work on a request.
            request = httpx.Request(
                "POST" if data else "GET",
                _parsed(self.url + path),
                headers=[*self._headers, ("content-length", str(len(data)))],
                stream=httpx.ByteStream(data),
                extensions={"timeout": timeout},
            )
            response = await transport.handle_async_request(request)
            return response.status_code, await response.aread()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConnectionError(repr(error)) from None
        finally:
            self._idle.append(transport)
