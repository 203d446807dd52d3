"""The proxy's connections to an engine. httpx would take as long for a request as all the rest of a turn."""

import asyncio

import aiohttp

from tim_plugin.remote.client import CONNECT_SECONDS, KEEP_ALIVE_SECONDS, Client

_LISTING = aiohttp.ClientTimeout(CONNECT_SECONDS)
_COMPLETION = aiohttp.ClientTimeout(None, sock_connect=CONNECT_SECONDS)


class EngineClient(Client):
    """Make it in the event loop that uses it. Requests past `max_connections` wait for one; 0 is no limit."""

    def __init__(self, url: str, key: str | None = None, max_connections: int = 0) -> None:
        super().__init__(url, key)
        connector = aiohttp.TCPConnector(limit=max_connections, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=self._tls)
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding",),
        )

    async def close(self) -> None:
        await self._session.close()

    async def _exchange(self, path: str, data: bytes) -> tuple[int, bytes]:
        method, timeout = ("POST", _COMPLETION) if data else ("GET", _LISTING)
        try:
            asked = self._session.request(method, self.url + path, data=data, timeout=timeout, allow_redirects=False)
            async with asked as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise ConnectionError(f"{type(error).__name__}: {error}") from None
