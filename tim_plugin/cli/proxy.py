"""Serve OpenAI's and Anthropic's APIs in front of an engine, and record the very tokens that it samples."""

import argparse
import asyncio
import functools
import math
import os
import signal
import socket
from contextlib import AsyncExitStack, closing
from pathlib import Path

import torch

from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import TimError
from tim_plugin.hf.loading import load_model, load_pretrained, skeleton
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.structure import stop_ids
from tim_plugin.hf.types import ModelConfig
from tim_plugin.hf.vision import image_token_id
from tim_plugin.proxy import open_files, require_packages
from tim_plugin.proxy.access import is_loopback
from tim_plugin.proxy.engines import BuiltinEngine, HttpEngine
from tim_plugin.proxy.limits import IMAGES_BODY_BYTES, TIMEOUT_SECONDS, Limits
from tim_plugin.remote.protocol import Query

KEY = "TIM_PROXY_KEY"
ENGINE_KEY = "TIM_ENGINE_KEY"
_DEFAULT_CAPTURE = "~/.local/state/tim-plugin/sessions"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face model: its name or folder")
    add("--url", help=f"a vLLM or SGLang server that serves it, with any key in {ENGINE_KEY} (default: built-in)")
    add(
        "--host",
        default="127.0.0.1",
        help=f"any address other than loopback needs a key in {KEY} (default: %(default)s)",
    )
    add("--port", type=int, default=8100, help="0 picks a free one (default: %(default)s)")
    keep = parser.add_mutually_exclusive_group().add_argument
    keep("--capture", metavar="FOLDER", type=Path, help=f"write each turn there (default: {_DEFAULT_CAPTURE})")
    keep("--no-capture", action="store_true", help="write nothing: a session is lost when it goes idle, or at exit")
    add(
        "--routing-replay", action="store_true", help="require routes (default: record them if the engine returns them)"
    )
    add("--keep-reasoning", action="store_true", help="keep reasoning in context, even if agent or template drops it")
    add("--chat-template", metavar="FILE", type=Path, help="a Jinja template to use instead of the model's")
    add("--timeout", type=_positive, default=TIMEOUT_SECONDS, help="seconds for one completion (default: %(default)g)")
    add("--idle-timeout", type=_positive, default=Limits.idle_seconds, help="seconds (default: %(default)g)")
    add(
        "--max-sessions",
        type=_count,
        default=Limits.sessions,
        help="the most sessions that may be open at once (default: %(default)s)",
    )
    add(
        "--max-body-bytes",
        type=_count,
        help="the largest size of a request (default: 16 MiB, or 64 where images are served)",
    )
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="of the built-in engine")
    add("--trust-remote-code", action="store_true", help="run the code in the model's repository")


def run(args: argparse.Namespace) -> int:
    require_packages("tim proxy", *(["aiohttp"] if args.url else []))
    from tim_plugin.proxy import server

    key = os.environ.get(KEY) or None
    if not key and not is_loopback(args.host):
        raise TimError(f"anyone who can reach --host {args.host!r} could use the proxy. Set a key in {KEY}")
    try:
        if args.capture:
            args.capture.mkdir(parents=True, exist_ok=True)
        source = args.chat_template and args.chat_template.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise TimError(f"--capture or --chat-template cannot be used: {error}") from None
    if args.capture and not os.access(args.capture, os.W_OK):
        raise TimError(f"cannot write to --capture {args.capture}")
    open_files.raise_limit()

    async def serve() -> int | None:
        async with AsyncExitStack() as stack:
            return await _serve(args, stack.enter_context(server.listen(args.host, args.port)), key, source, stack)

    stopped_by = asyncio.run(serve())
    if stopped_by:
        signal.raise_signal(stopped_by)
    return 0


async def _serve(
    args: argparse.Namespace, listener: socket.socket, key: str | None, source: str | None, stack: AsyncExitStack
) -> int | None:
    """Returns the signal that ended it."""
    from tim_plugin.proxy import server
    from tim_plugin.proxy.app import create_app
    from tim_plugin.proxy.chat.rehearsal import load_template
    from tim_plugin.proxy.session import Session, SessionSettings
    from tim_plugin.proxy.sessions import Sessions
    from tim_plugin.proxy.store import Store, default_folder

    load = functools.partial(load_pretrained, name=args.model, trust_remote_code=args.trust_remote_code)
    tokenizer = load("AutoTokenizer")
    config = load("AutoConfig")
    processor = no_images = None
    if image_token_id(config):
        try:
            processor = load("AutoProcessor")
        except TimError as error:
            no_images = " ".join(str(error).split())[:300]
    own_template = tokenizer.chat_template or getattr(processor, "chat_template", None)
    tokenizer.chat_template = own_template if source is None else source
    try:
        generation = load("GenerationConfig")
    except TimError:  # it is optional
        generation = None
    template, notes = load_template(tokenizer, stop_ids(config.get_text_config(), generation))
    if processor and not args.url:
        no_images = "the built-in engine takes none, unlike a server given with --url"
    if no_images:
        template.no_images = no_images
    elif processor:
        template.take_images(processor, {})
    layout = _layout(config, args)
    engine: BuiltinEngine | HttpEngine
    if args.url:
        from tim_plugin.remote.client import Client

        client = Client(args.url, os.environ.get(ENGINE_KEY), open_files.max_connections())
        stack.push_async_callback(client.close)
        await client.connect()
        engine = HttpEngine(client, layout, getattr(config.get_text_config(), "vocab_size", None))
        context = client.protocol.context_length
        where = f"{client.protocol.engine} at {client.url}"
        if args.routing_replay and (await engine.generate(Query([1, 2], 1))).routes is None:
            raise TimError(f"{client.url} returns no routes. Start it with --enable-return-routed-experts")
    else:
        model = load_model(args.model, "auto", args.device, args.trust_remote_code)
        engine = BuiltinEngine(model, template.decode, layout is not None)
        context = None
        where = f"the built-in engine in {model.dtype}"
    context = (
        context or getattr(config.get_text_config(), "max_position_embeddings", None) or tokenizer.model_max_length
    )
    settings = SessionSettings(context, keep_reasoning=args.keep_reasoning, timeout=args.timeout)
    body_bytes = args.max_body_bytes or (IMAGES_BODY_BYTES if template.vision else Limits.body_bytes)
    limits = Limits(body_bytes, args.max_sessions, args.idle_timeout)
    store = None
    if not args.no_capture:
        store = Store(args.capture or default_folder(), args.model, is_default=not args.capture)
    sessions = Sessions(lambda: Session(template, engine, settings), limits, store)
    kept = f"in memory only, and lost after {args.idle_timeout:g} s idle or at exit"
    if store:
        kept = f"each turn is written to {store.folder}; {sessions.recover()} left open there can be resumed"
    routes = "recorded" if layout else "none"
    if layout and args.url and not args.routing_replay:
        routes += " if they come"
    lines = [
        f"Serving {args.model} from {where} at {server.url_of(listener)}/sessions/ID/v1",
        f"  context: {context} tokens; routes: {routes}; tools: {template.tool_support}",
        f"  sessions: {kept}",
        *(f"  chat template: {note}" for note in notes),
    ]
    if image_token_id(config):
        lines.append(f"  images: {template.image_support}")
    web = server.WebServer(create_app(sessions, args.model, key))
    if web.max_connections < limits.sessions:
        lines.append(f"  connections: {web.max_connections} at once, by the hard limit of open files; others wait")
    with web.signals(), closing(sessions):
        print("\n".join(lines), flush=True)
        await web.serve([listener])
    return web.signal


def _layout(config: ModelConfig, args: argparse.Namespace) -> RouteLayout | None:
    from transformers import AutoModel

    try:
        return route_layout(skeleton(AutoModel, config, args.trust_remote_code))
    except (ValueError, ImportError) as error:  # a dense model, above all
        if args.routing_replay:
            raise TimError(f"--routing-replay cannot be used: {error}") from None
        return None


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("expected a number above 0")
    return float(text)


def _count(text: str) -> int:
    return int(_positive(str(int(text))))
