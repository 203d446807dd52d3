"""Patches an agent-loop worker to note what the engine saw and sampled, and to send the verdict with each trajectory.

The verdict travels to the trainer because veRL's V1 logs an agent loop's exception and trains on.
"""

import functools
import json
import zlib
from contextvars import ContextVar
from typing import Any

import numpy as np
from verl.workers.rollout.llm_server import LLMServerClient

from tim_adapters.verl.support import require_method
from tim_plugin.passthrough import Audit, EngineCall, audit

# The key in an agent loop's `extra_fields`. It holds JSON, which passes through every transport unchanged.
TRACE_FIELD = "tim_trace"
_calls: ContextVar[list[EngineCall] | None] = ContextVar("tim_engine_calls", default=None)


def install(worker: Any) -> None:
    run = require_method(worker, "_run_agent_loop", "sampling_params")
    postprocess = require_method(worker, "_agent_loop_postprocess", "output", "validate")
    # On the base class, to see each part of a rollout that a subclass resumes under new weights.
    generate = require_method(LLMServerClient, "generate", "prompt_ids")

    @functools.wraps(generate)
    async def traced_generate(client: Any, *args: Any, prompt_ids: Any, **kwargs: Any) -> Any:
        prompt = list(prompt_ids)  # the agent loop may extend its list later
        output = await generate(client, *args, prompt_ids=prompt_ids, **kwargs)
        calls = _calls.get()
        if calls is not None:
            calls.append(EngineCall(prompt, list(output.token_ids), output.extra_fields.get("global_steps")))
        return output

    async def traced_run(*args: Any, **kwargs: Any) -> Any:
        token = _calls.set([])
        try:
            return await run(*args, **kwargs)
        finally:
            _calls.reset(token)

    async def traced_postprocess(output: Any, validate: bool, **kwargs: Any) -> Any:
        if not validate:
            for segment in output if isinstance(output, list) else [output]:
                # A copy, since the segments of one session may share their fields.
                segment.extra_fields = {**segment.extra_fields, TRACE_FIELD: _trace(segment, _calls.get())}
        return await postprocess(output, validate, **kwargs)

    LLMServerClient.generate = traced_generate
    worker._run_agent_loop = traced_run
    worker._agent_loop_postprocess = traced_postprocess


def read_trace(trace: str | None, token_ids: Any) -> Audit | None:
    """The audit of the ids that reached the trainer."""
    if not trace:
        return None
    problem, versions, checksum = json.loads(trace)
    if problem is None and checksum != _checksum(token_ids):
        problem = "whose ids changed between the agent loop and the trainer"
    return Audit(problem, [tuple(part) for part in versions])


def _trace(output: Any, calls: list[EngineCall] | None) -> str | None:
    if not calls:
        return None
    token_ids = [*output.prompt_ids, *output.response_ids]
    for name in ("response_mask", "response_logprobs"):
        values = getattr(output, name)
        if values is not None and len(values) != len(output.response_ids):
            return json.dumps([f"which has {len(output.response_ids)} ids and {len(values)} in {name}", [], 0])
    result = audit(token_ids, [0] * len(output.prompt_ids) + list(output.response_mask), calls)
    return json.dumps([result.problem, result.versions, _checksum(token_ids)])


def _checksum(token_ids: Any) -> int:
    return zlib.crc32(np.asarray(token_ids, dtype="<i8").tobytes())
