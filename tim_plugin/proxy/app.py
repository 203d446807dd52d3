"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tim_plugin.proxy.access import admit
from tim_plugin.proxy.api import anthropic_messages, openai_chat, openai_completions, openai_responses
from tim_plugin.proxy.api.request import ApiRequest
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.session import aside, work_size
from tim_plugin.proxy.sessions import Sessions
from tim_plugin.proxy.turns import Turn, records

_T = TypeVar("_T")
_PROTOCOLS: dict[str, type[ApiRequest]] = {
    "chat/completions": openai_chat.ChatCompletionRequest,
    "responses": openai_responses.ResponsesRequest,
    "completions": openai_completions.CompletionRequest,
    "messages": anthropic_messages.MessagesRequest,
    # So that one base URL serves every client: Anthropic's adds /v1 by itself.
    "v1/messages": anthropic_messages.MessagesRequest,
}
_HINT = (
    "The base URL is /sessions/ID/v1, with /chat/completions, /responses, /completions, /messages and /models under it."
)


def create_app(sessions: Sessions, model: str, key: str | None) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        expiry = asyncio.create_task(sessions.expire())
        yield
        expiry.cancel()

    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "tim-plugin"}

    def admitted(request: Request) -> str:
        name = request.path_params.get("name")
        admit(request.headers, key, name)
        return name or ""

    def completing(protocol: type[ApiRequest]) -> Callable[[Request], Awaitable[Response]]:
        async def complete(request: Request) -> Response:
            name = admitted(request)
            body = await _body(request, sessions.limits.body_bytes)
            await sessions.wake(name, lambda session: protocol.read(body, session)[1])
            with sessions.use(name) as session:
                session.last_refusal = None
                try:
                    asked, chat_request = await aside(work_size(body), protocol.read, body, session)
                    turns = await _unless_disconnected(request, session.complete(chat_request, len(body)))
                except ApiError as error:
                    session.last_refusal = error
                    raise
            whole = asked.answer(model, turns, session.template)
            if asked.stream:
                return Response(asked.events(whole), media_type="text/event-stream")
            return _json(whole)

        return complete

    async def count_tokens(request: Request) -> Response:
        name = admitted(request)
        body = await _body(request, sessions.limits.body_bytes)
        await sessions.wake(name, lambda session: anthropic_messages.MessagesRequest.read(body, session)[1])
        with sessions.use(name) as session:
            _, chat_request = await aside(work_size(body), anthropic_messages.MessagesRequest.read, body, session)
            return _json({"input_tokens": await session.count_tokens(chat_request, len(body))})

    async def models(request: Request) -> Response:
        admitted(request)
        return _json({"object": "list", "data": [card]})

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    async def trajectories(request: Request) -> Response:
        name = admitted(request)
        form = request.query_params.get("format", "json")
        if form not in ("json", "jsonl"):
            raise ApiError(400, "format is json or jsonl.", param="format")
        await sessions.wake(name)
        turns = list(sessions.get(name).turns)
        if form == "json":
            return StreamingResponse(_listed(turns, name), media_type="application/json")
        return StreamingResponse(
            (to_json(record) + b"\n" for record in records(turns, name)), media_type="application/jsonl"
        )

    async def end(request: Request) -> Response:
        name = admitted(request)
        await _body(request, sessions.limits.body_bytes)
        return _Farewell(sessions, name)

    routes = [
        Route(f"/sessions/{{name}}/v1/{path}", completing(protocol), methods=["POST"])
        for path, protocol in _PROTOCOLS.items()
    ]
    for prefix in ("/sessions/{name}", "/sessions/{name}/v1"):
        routes.append(Route(f"{prefix}/v1/messages/count_tokens", count_tokens, methods=["POST"]))
    for prefix in ("", "/sessions/{name}"):
        routes += [Route(f"{prefix}/v1/models", models), Route(f"{prefix}/health", health)]
    routes += [Route("/sessions/{name}/trajectories", trajectories), Route("/sessions/{name}", end, methods=["DELETE"])]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error)
    return Starlette(routes=routes, lifespan=lifespan, exception_handlers=handlers)


class _Farewell(Response):
    """The answer to a DELETE. The session ends only once its records have left for a client that is still there."""

    def __init__(self, sessions: Sessions, name: str) -> None:
        self._sessions = sessions
        self._name = name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gone = asyncio.ensure_future(receive())
        try:
            async with self._sessions.ending(self._name) as turns:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
                )
                chunks = _listed(turns, self._name)
                while chunk := await asyncio.to_thread(next, chunks, b""):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    if gone.done():
                        raise ClientDisconnect
            await send({"type": "http.response.body"})
        except ClientDisconnect:
            pass
        finally:
            gone.cancel()


def _listed(turns: Sequence[Turn], name: str) -> Iterator[bytes]:
    yield b"["
    for index, record in enumerate(records(turns, name)):
        yield b"," * bool(index) + to_json(record)
    yield b"]"


async def _body(request: Request, limit: int) -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise ApiError(413, f"The body is over {limit} bytes.", "body_too_large")


async def _unless_disconnected(request: Request, work: Coroutine[object, object, _T]) -> _T:
    # With the body read, all that can still arrive is the disconnect.
    gone = asyncio.ensure_future(request.receive())
    with anyio.CancelScope() as scope:
        gone.add_done_callback(lambda _: scope.cancel())
        try:
            return await work
        finally:
            gone.cancel()
    raise ClientDisconnect


def _json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. {_HINT}", "unknown_url")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "The client went away.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The proxy failed: {type(error).__name__}: {error}")
    is_anthropic = "/v1/messages" in request.url.path or "anthropic-version" in request.headers
    if is_anthropic:
        body = anthropic_messages.error_body(error)
    else:
        body = openai_chat.error_body(error)
    # Both makers' clients read this. Without it they would sample twice more, to no end.
    return _json(body, error.status, {"x-should-retry": "true" if error.may_pass else "false"})
