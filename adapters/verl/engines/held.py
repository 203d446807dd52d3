"""Brings the fingerprints of the engines' ranks to the driver. Healthy replicas hold the same, so only one's travel."""

import base64
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from tim_adapters.verl import workers
from tim_plugin.guard.weights.fingerprints import Fingerprint

ReadServer = Callable[[Any], Awaitable[list[str]]]


def read_servers(servers: Sequence[Any], ask: ReadServer) -> list[list[Fingerprint]]:
    """Returns each server's ranks. Servers that hold the same share one list."""
    digests = workers.call_each(servers, _read, ask, seconds=workers.STEP_SECONDS)
    distinct = dict(zip(digests, servers, strict=True))
    answers = workers.call_each(list(distinct.values()), _fetch, seconds=workers.STEP_SECONDS)
    ranks = {digest: [*map(Fingerprint.from_bytes, encoded)] for digest, encoded in zip(distinct, answers, strict=True)}
    return [ranks[digest] for digest in digests]


def _read(server: Any, ask: ReadServer) -> bytes:
    server.tim_held = workers.in_server_loop(server, ask)
    return hashlib.sha256(" ".join(server.tim_held).encode()).digest()


def _fetch(server: Any) -> list[bytes]:
    return [base64.b64decode(rank) for rank in server.tim_held]
