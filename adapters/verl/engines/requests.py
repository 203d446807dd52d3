"""The plugin's own requests to vLLM's and SGLang's servers. None is left in flight."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

import ray
from ray.actor import ActorHandle

from tim_adapters.verl import workers
from tim_plugin.doctor.live.sides import REQUEST_PREFIX
from tim_plugin.errors import BrokenJobError

# Given a server and a request's id.
Abort = Callable[[Any, str], Awaitable[None]]
# An abort that overtakes its request does nothing, so it is sent again after this long.
_REPEAT_SECONDS = 1.0


def generate(
    servers: Sequence[ActorHandle], abort: Abort, prompt_ids: list[int], params: Mapping[str, object], seconds: float
) -> list[Any]:
    """Returns each server's answer to one prompt."""
    return generate_all([(server, prompt_ids) for server in servers], abort, params, seconds)


def generate_all(
    prompts: Sequence[tuple[ActorHandle, list[int]]], abort: Abort, params: Mapping[str, object], seconds: float
) -> list[Any]:
    """Returns the answer to each prompt.

    A request that is late is aborted and drained, since a busy engine must not sleep.
    """
    calls = {}
    for server, prompt_ids in prompts:
        request_id = f"{REQUEST_PREFIX}{uuid4().hex}"
        call = server.generate.remote(request_id=request_id, prompt_ids=prompt_ids, sampling_params=dict(params))
        calls[call] = (server, request_id)
    _, late = ray.wait(list(calls), num_returns=len(calls), timeout=seconds)
    if not late:
        return workers.wait(list(calls))
    deadline = time.monotonic() + workers.STEP_SECONDS
    while late:
        if time.monotonic() > deadline:
            raise BrokenJobError(f"the engine is still running a request {workers.STEP_SECONDS} s after its abort")
        for server, request_id in map(calls.__getitem__, late):
            with suppress(Exception):  # the request may still end by itself
                workers.call_each([server], workers.in_server_loop, abort, request_id, seconds=workers.STEP_SECONDS)
        _, late = ray.wait(late, num_returns=len(late), timeout=_REPEAT_SECONDS)
    raise TimeoutError(f"the engine did not answer within {seconds:.3g} s, and the request was aborted")


def prompt_log_probs(output: Any, prompt_ids: list[int]) -> list[list[float]]:
    """Returns one for each token of the prompt but the first."""
    scores = output.extra_fields.get("prompt_logprobs") or []
    if len(scores) != len(prompt_ids):
        raise RuntimeError("the engine could not score the prompt. Its own log says why")
    return scores[:-1]
