"""Prefill-decode disaggregation. veRL returns the decode server's answer, which knows nothing of the prompt."""

import asyncio
from collections.abc import Awaitable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from ray.actor import ActorHandle

from tim_adapters.patch import Original, Patch
from tim_adapters.verl import workers

_PROMPT_SCORES = "prompt_logprobs"


def with_decoders(servers: Sequence[ActorHandle], seconds: float | None = None) -> list[list[ActorHandle]]:
    """Returns each replica's servers. veRL lists only the first."""
    decoders = workers.call_each(servers, _decoders, seconds=seconds)
    return [[server, *rest] for server, rest in zip(servers, decoders, strict=True)]


def _decoders(server: object) -> list[ActorHandle]:
    return [peer.handle if isinstance(peer, _Peer) else peer for peer in getattr(server, "_pd_decode_peers", ())]


def join_legs(server: Any, on_generate: Patch, skip_option: str | None) -> None:
    """This runs in a prefill server. `on_generate` calls `note_prefill`, and sees only the server's calls to itself.

    `skip_option` tells a decode server how many routes to leave out. Without one, it returns filler for the prompt.
    """
    if decoders := _decoders(server):
        prefills: dict[str, Awaitable[Any]] = {}
        on_generate.install(prefills, on=server)
        server._pd_decode_peers = [_Peer(handle, prefills, skip_option) for handle in decoders]


def note_prefill(
    prefills: dict[str, Awaitable[Any]],
    original: Original,
    prompt: object,
    params: object,
    name: str,
    **options: object,
) -> Awaitable[Any]:
    """Under disaggregation: adds the prompt's routes and log-probs from the prefill server to the decoder's answer."""
    prefills[name.removesuffix("_P")] = task = asyncio.ensure_future(original(prompt, params, name, **options))
    return task


class _Peer:
    """Takes the place of a decode server's handle."""

    def __init__(self, handle: ActorHandle, prefills: dict[str, Awaitable[Any]], skip_option: str | None) -> None:
        self.handle = handle
        self._prefills = prefills
        self._skip_option = skip_option
        self.generate = SimpleNamespace(remote=self._generate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.handle, name)

    async def _generate(self, prompt: Sequence[int], params: dict[str, Any], name: str, **options: object) -> object:
        prefill = self._prefills.pop(name.removesuffix("_D"))
        scores_prompt = params.pop(_PROMPT_SCORES, None) is not None
        if self._skip_option and (known := (await prefill).routed_experts) is not None:
            params[self._skip_option] = len(known)
        output, first = await asyncio.gather(self.handle.generate.remote(prompt, params, name, **options), prefill)
        if scores_prompt:
            output.extra_fields |= {key: first.extra_fields.get(key) for key in (_PROMPT_SCORES, "prompt_ids")}
        head = first.routed_experts
        tail = output.routed_experts
        if self._skip_option and head is not None:
            output.routed_experts = head if tail is None else np.concatenate([head, tail])
        elif not self._skip_option and tail is not None:
            output.routed_experts = None if head is None else np.concatenate([head, tail[len(head) :]])
        return output
