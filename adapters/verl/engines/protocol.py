"""What the plugin needs to know of a rollout engine."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from ray.actor import ActorHandle

from tim_adapters.verl import workers
from tim_adapters.verl.engines.disaggregation import with_decoders
from tim_adapters.verl.settings import ROOT, SWITCHES, Launch
from tim_plugin.guard.checksums import MODULUS, Checksums, join_ranks
from tim_plugin.remote.protocol import Query

Servers = Sequence[ActorHandle]
# Reading a large model's weights takes seconds. Past this, the engine is stuck.
_PATIENCE_SECONDS = 300


class Engine(Protocol):
    """The defaults are those of an engine that the plugin does not know, whose log-probs it can only measure."""

    # Whether it returns the tokens that top-p and top-k kept.
    returns_sets: bool = False
    # Whether the float32 head is switched on from afar, so that only its log-probs can confirm it.
    needs_head_check: bool = True

    def configure(self, launch: Launch) -> None:
        """At start-up: derive the engine's own settings from the alignment switches, or refuse them."""
        name = launch.get("rollout.name")
        launch.refuse(SWITCHES, f"the rollout engine {name!r}", f"Set {ROOT}.rollout.name to vllm or sglang")

    def folded_temperature(self, launch: Launch) -> float:
        """The temperature that the engine applies by itself, by which each request's is therefore divided."""
        return 1.0

    def align(self, servers: Servers, launch: Launch) -> None:
        """Once the servers run: do what no setting can, and check that the settings arrived."""
        return

    def stop_params(self, query: Query) -> dict[str, object]:
        """Without these it samples on past a stop, and the proxy cuts its tokens there."""
        return {}

    def sync_obstacle(self, launch: Launch) -> str | None:
        """Why its weights cannot be read. If they can, the next two are called."""
        return f"it cannot read the weights of the engine {launch.get('rollout.name')!r}"

    def enable_reading(self, launch: Launch) -> None:
        """At start-up."""
        return

    def read_weights(self, servers: Servers, dtype: str) -> list[Checksums]:
        """Of each server, which has to be awake."""
        return []


def read_ranks(servers: Servers, ask: Callable[[Any, str], Awaitable[list[str]]], dtype: str) -> list[Checksums]:
    """`ask(server, dtype)` gives each rank's checksums as JSON. A prefill server answers for its decoders too."""
    replicas = with_decoders(servers)
    answers = iter(workers.call_each([server for each in replicas for server in each], _ask_in_loop, ask, dtype))
    return [functools.reduce(_as_one, [_joined(tuple(next(answers))) for _ in each]) for each in replicas]


def _as_one(first: Checksums, other: Checksums) -> Checksums:
    """A tensor on which two servers disagree gets a checksum that is neither's, so that it cannot pass."""
    both = dict(first)
    for name, (total, size, is_buffer) in first.items():
        if name in other and other[name][0] != total and other[name][1] == size:
            both[name] = (total + other[name][0] + 1) % MODULUS, size, is_buffer
    return both


def _ask_in_loop(server: Any, ask: Callable[..., Any], dtype: str) -> list[str]:
    """Ray runs this outside the event loop that the engine's client belongs to."""
    call = asyncio.run_coroutine_threadsafe(ask(server, dtype), server._server_task.get_loop())
    return call.result(_PATIENCE_SECONDS)


@functools.lru_cache(1)  # healthy replicas all give the same answer
def _joined(ranks: tuple[str, ...]) -> Checksums:
    return join_ranks([json.loads(rank) for rank in ranks])
