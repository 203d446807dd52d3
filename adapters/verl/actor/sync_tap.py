"""Runs in veRL's actors: checksums what the trainer sends, and what each engine holds."""

import asyncio
import functools
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tim_adapters import sglang
from tim_adapters.verl import workers
from tim_adapters.verl.compat import require_method
from tim_adapters.verl.settings.alignment import BUILT_IN
from tim_plugin import TimError
from tim_plugin.guard.checksums import Checksums, Collector, join_ranks, of_model

_PATIENCE_SECONDS = 300


def tap_trainer(process: Any, dtype: str) -> None:
    """On one rank, since every rank gathers whole tensors. They are read as they pass, and never gathered twice."""
    engine = next(worker.actor.engine for worker in process.worker_dict.values() if getattr(worker, "actor", None))
    export = require_method(engine, "get_per_tensor_param")
    process.tim_sent, process.tim_sent_seconds = Collector(dtype), 0.0

    def tapped(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, values in weights:
            started = time.perf_counter()
            process.tim_sent.add(name, values)
            process.tim_sent_seconds += time.perf_counter() - started
            yield name, values

    @functools.wraps(export)
    def get_per_tensor_param(*args: Any, **kwargs: Any) -> Any:
        weights, peft_config = export(*args, **kwargs)
        return tapped(weights), peft_config

    engine.get_per_tensor_param = get_per_tensor_param


def take_sent(process: Any, dtype: str) -> tuple[Checksums, float]:
    """What was sent since the last call, and the time that its checksums took."""
    taken = process.tim_sent.read(), process.tim_sent_seconds
    process.tim_sent, process.tim_sent_seconds = Collector(dtype), 0.0
    return taken


def tap_built_in(server: Any) -> None:
    """The built-in engine keeps an adapter in its hooks, so it is noted as the loader takes it."""
    load = require_method(server.loader, "load_adapter", "weights")
    server.tim_adapter = []

    def load_adapter(weights: Iterable[tuple[str, Tensor]], *args: Any) -> None:
        weights = list(weights)
        load(weights, *args)
        server.tim_adapter = weights

    server.loader.load_adapter = load_adapter


def read_engines(servers: Sequence[Any], engine: str, dtype: str) -> list[Checksums]:
    """The engines have to be awake."""
    if engine == BUILT_IN:
        return workers.call_each(servers, _read_built_in, dtype)
    return [_joined(tuple(ranks)) for ranks in workers.call_each(servers, _read_ranks, engine, dtype)]


@functools.lru_cache(1)  # healthy replicas all give the same answer
def _joined(ranks: tuple[str, ...]) -> Checksums:
    return join_ranks([json.loads(rank) for rank in ranks])


def _read_built_in(server: Any, dtype: str) -> Checksums:
    return of_model(server.scheduler.model, dtype, server.tim_adapter)


def _read_ranks(server: Any, engine: str, dtype: str) -> list[str]:
    """Ray runs this outside the event loop that the engine's client belongs to."""
    call = (_ask_vllm if engine == "vllm" else _ask_sglang)(server, dtype)
    return asyncio.run_coroutine_threadsafe(call, server._server_task.get_loop()).result(_PATIENCE_SECONDS)


async def _ask_vllm(server: Any, dtype: str) -> list[str]:
    return await server.engine.collective_rpc("tim_checksums", args=(dtype,))


async def _ask_sglang(server: Any, dtype: str) -> list[str]:
    from sglang.srt.managers.io_struct import CheckWeightsReqInput

    request = CheckWeightsReqInput(action=sglang.ACTION + dtype)
    success, message, *payload = await server.tokenizer_manager.check_weights(request)
    if not success or not payload:
        raise TimError(f"SGLang did not load tim-plugin ({message}). It needs 0.5.14, and 'tim' in any SGLANG_PLUGINS")
    return [rank["tim"] for rank in payload[0]]
