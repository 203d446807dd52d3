"""An engine that speaks SGLang's protocol and answers at once, and `tim proxy` in front of it."""

import multiprocessing
import random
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

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
REPLY_TOKENS = 64


def reply_to(prompt: list[int], length: int = REPLY_TOKENS) -> list[int]:
    """Tokens that depend on the whole prompt, so that a mixed-up session shows."""
    return [*random.Random(zlib.crc32(to_json(prompt))).choices(range(300, 40_000), k=length - 1), 0]


def _serve(listener: Any) -> None:
    async def models(_: Request) -> Response:
        return Response(to_json({"data": [{"id": MODEL, "owned_by": "sglang"}]}))

    async def generate(request: Request) -> Response:
        ids = reply_to(from_json(await request.body())["input_ids"])
        return Response(to_json({"meta_info": {"output_token_logprobs": [[-0.5, token, None] for token in ids]}}))

    routes = [Route("/v1/models", models), Route("/generate", generate, methods=["POST"])]
    server.WebServer(Starlette(routes=routes)).run([listener])


@contextmanager
def engine() -> Iterator[str]:
    """Its URL."""
    with server.listen("127.0.0.1", 0) as listener:
        process = multiprocessing.Process(target=_serve, args=(listener,), daemon=True)
        process.start()
        try:
            yield server.url_of(listener)
        finally:
            process.kill()


@contextmanager
def proxy(engine_url: str, capture: Path) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Its URL and its process."""
    command = [str(Path(sys.executable).with_name("tim")), "proxy", "--model", MODEL, "--url", engine_url, "--port=0"]
    with subprocess.Popen([*command, f"--capture={capture}"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1].partition("/sessions")[0], process
        finally:
            process.terminate()
