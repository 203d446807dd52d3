"""A vLLM or SGLang server as the proxy's engine.

Nothing is streamed from it: vLLM's OpenAI streams carry no routes, and a reply cut off midway could not be recorded.
"""

import functools
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic_core import from_json, to_json

from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import TimError
from tim_plugin.proxy.errors import ApiError, unsupported
from tim_plugin.remote.protocol import Answer, Protocol, Query, base_url

_CONNECT_SECONDS = 30.0
# Below the five seconds after which both engines close an idle connection.
_KEEP_ALIVE_SECONDS = 3.0
_parsed = functools.cache(httpx.URL)


class HttpEngine:
    """Asks for routes if there is a `layout`. Once some have come, every reply needs them."""

    protocol: Protocol

    def __init__(self, url: str, layout: RouteLayout | None = None, key: str | None = None) -> None:
        self.url, self._layout = base_url(url), layout
        self.returns_routes = False
        self._headers = [("host", urlsplit(self.url).netloc), ("content-type", "application/json")]
        self._headers += [("authorization", f"Bearer {key}")] if key else []
        self._tls = httpx.create_ssl_context()
        # One connection each. httpx's own pool scans all its connections for every request.
        self._idle: list[httpx.AsyncHTTPTransport] = []

    async def connect(self) -> None:
        try:
            self.protocol = Protocol(self.url, await self._call("/v1/models", None))
        except ApiError as error:
            raise TimError(str(error)) from None

    async def generate(self, query: Query) -> Answer:
        protocol = self.protocol
        if query.seed is not None and protocol.engine == "sglang":
            raise unsupported("seed", "SGLang has no seed for a single request")
        answer = protocol.read(await self._call(protocol.path, protocol.body(query, self._layout)), query, self._layout)
        if answer.routes is not None:
            self.returns_routes = True
        elif self.returns_routes and answer.finish == "abort":
            return Answer([], [], "abort")  # tokens that cannot be replayed are sampled again
        elif self.returns_routes:
            raise TimError(f"{protocol.engine} returned no routes, although it did before")
        return answer

    async def _call(self, path: str, body: Any) -> Any:
        limits = httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS)
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(verify=self._tls, limits=limits)
        # The session bounds the time that a completion takes.
        timeout = {"connect": _CONNECT_SECONDS, "read": None if body else _CONNECT_SECONDS}
        data = to_json(body) if body else b""
        try:
            # Given as a stream, the body spares httpx a third of its work on a request.
            request = httpx.Request(
                "POST" if body else "GET",
                _parsed(self.url + path),
                headers=[*self._headers, ("content-length", str(len(data)))],
                stream=httpx.ByteStream(data),
                extensions={"timeout": timeout},
            )
            response = await transport.handle_async_request(request)
            content = await response.aread()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise TimError(f"no answer from {self.url}{path}: {error!r}. Is the server up at that address?") from None
        finally:
            self._idle.append(transport)
        if response.status_code != 200:
            problem = f"{self.url}{path} answered {response.status_code}: {content[:500].decode(errors='replace')}"
            raise ApiError(400, problem, "engine_refused") if response.status_code == 400 else TimError(problem)
        try:
            return from_json(content)
        except ValueError as error:
            raise TimError(f"no JSON from {self.url}{path}: {error}") from None
