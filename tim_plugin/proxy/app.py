"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tim_plugin.proxy.access import admit
from tim_plugin.proxy.api import openai_chat
from tim_plugin.proxy.api.openai_chat import parse_request
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.sessions import Sessions

_T = TypeVar("_T")


def create_app(sessions: Sessions, model: str, key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        expiry = asyncio.create_task(sessions.expire())
        yield
        expiry.cancel()
        await sessions.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "tim-plugin"}

    def admitted(request: Request) -> str:
        name = request.path_params.get("name")
        admit(request.headers, key, name)
        return name or ""

    async def chat(request: Request) -> Response:
        name = admitted(request)
        body = await _body(request, sessions.limits.body_bytes)
        with sessions.use(name) as session:
            session.last_refusal = None
            try:
                asked = parse_request(body)
                choices = await _unless_disconnected(request, session.complete(asked))
            except ApiError as error:
                session.last_refusal = error
                raise
        whole = openai_chat.completion(asked, model, choices, session.template)
        if not asked.stream:
            return _json(whole)
        return Response(
            openai_chat.events(whole, bool(asked.stream_options.include_usage)), media_type="text/event-stream"
        )

    async def models(request: Request) -> Response:
        admitted(request)
        return _json({"object": "list", "data": [card]})

    async def trajectories(request: Request) -> Response:
        name, form = admitted(request), request.query_params.get("format", "json")
        if form not in ("json", "jsonl"):
            raise ApiError(400, "format is json or jsonl.", param="format")
        return await _records(sessions.get(name), name, form)

    async def end(request: Request) -> Response:
        name = admitted(request)
        return await _records(await sessions.end(name), name, "json")

    app.add_route("/sessions/{name}/v1/chat/completions", chat, ["POST"])
    app.add_route("/sessions/{name}/v1/models", models, ["GET"])
    app.add_route("/sessions/{name}/trajectories", trajectories, ["GET"])
    app.add_route("/sessions/{name}", end, ["DELETE"])
    app.add_route("/v1/models", models, ["GET"])
    return app


async def _body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"The body is over {limit} bytes.", "body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _unless_disconnected(request: Request, work: Coroutine[object, object, _T]) -> _T:
    # With the body read, all that can still arrive is the disconnect.
    task, gone = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


async def _records(session: Session, name: str, form: str) -> Response:
    records = await asyncio.to_thread(session.records, name)
    if form == "json":
        return _json(records)
    return Response(b"".join(to_json(record) + b"\n" for record in records), media_type="application/jsonl")


def _json(body: object, status: int = 200) -> Response:
    return Response(to_json(body), status, media_type="application/json")


async def _error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = "The base URL is /sessions/ID/v1, with /chat/completions and /models under it."
        error = ApiError(error.status_code, f"{error.detail}. {hint}", "unknown_url")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "The client went away.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The proxy failed: {type(error).__name__}: {error}")
    return _json(error.body(), error.status)
