"""An engine that speaks SGLang's protocol and answers at once, and `tim proxy` in front of it."""

import asyncio
import multiprocessing
import random
import resource
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tim_plugin.proxy import server
from tim_plugin.proxy.open_files import raise_limit

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
REPLY_TOKENS = 64


def reply_to(prompt: list[int], length: int = REPLY_TOKENS) -> list[int]:
    """Tokens that depend on the whole prompt, so that a mixed-up session shows."""
    return [*random.Random(zlib.crc32(to_json(prompt))).choices(range(300, 40_000), k=length - 1), 0]


def _serve(listener: Any, batch: int, seconds: float) -> None:
    raise_limit()
    waiting: list[asyncio.Event] = []

    async def fill_batch() -> None:
        waiting.append(full := asyncio.Event())
        if len(waiting) == batch:
            while waiting:
                waiting.pop().set()
        await full.wait()
        await asyncio.sleep(seconds)

    async def models(_: Request) -> Response:
        return Response(to_json({"data": [{"id": MODEL, "owned_by": "sglang"}]}))

    async def generate(request: Request) -> Response:
        ids = reply_to(from_json(await request.body())["input_ids"])
        if batch > 1 or seconds:
            await fill_batch()
        return Response(to_json({"meta_info": {"output_token_logprobs": [[-0.5, token, None] for token in ids]}}))

    routes = [Route("/v1/models", models), Route("/generate", generate, methods=["POST"])]
    server.WebServer(Starlette(routes=routes)).run([listener])


@contextmanager
def engine(batch: int = 1, seconds: float = 0.0) -> Iterator[str]:
    """Its URL. It answers `seconds` after it has `batch` requests."""
    with server.listen("127.0.0.1", 0) as listener:
        process = multiprocessing.Process(target=_serve, args=(listener, batch, seconds), daemon=True)
        process.start()
        try:
            yield server.url_of(listener)
        finally:
            process.kill()


@contextmanager
def proxy(
    engine_url: str, capture: Path, open_files: tuple[int, int] | None = None
) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Its URL and its process, which starts with that soft and hard limit of `open_files`."""
    command = [str(Path(sys.executable).with_name("tim")), "proxy", "--model", MODEL, "--url", engine_url, "--port=0"]
    with subprocess.Popen([*command, f"--capture={capture}"], stdout=subprocess.PIPE, text=True) as process:
        try:
            if open_files:  # long before it has imported torch, and so before it looks
                resource.prlimit(process.pid, resource.RLIMIT_NOFILE, open_files)
            assert process.stdout
            yield process.stdout.readline().split()[-1].partition("/sessions")[0], process
        finally:
            process.terminate()
