"""Patches an agent-loop worker to note what the engine saw, sampled and routed, and to attach that to each trajectory.

Faults travel to the trainer with the trajectory, because veRL's V1 logs an agent loop's exception and trains on.
"""

import asyncio
import functools
import json
import zlib
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from verl.experimental.agent_loop import AgentLoopOutput
from verl.workers.rollout.llm_server import LLMServerClient

from tim_adapters.verl.compat import require_method
from tim_adapters.verl.fields import SETS_FIELD, TRACE_FIELD
from tim_plugin import TimError
from tim_plugin.config import AgentConfig
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.passthrough import Audit, audit, reencoding_differs
from tim_plugin.data.routes import RouteLayout, signed, validate_routes


class Wanted(NamedTuple):
    """`layout` is given when routes are. `folded_temperature` is the one that the engine applies by itself."""

    layout: RouteLayout | None = None
    sets: bool = False
    folded_temperature: float = 1.0
    reencoding: bool = False


@dataclass
class _Rollout:
    loop: str
    calls: list[EngineCall] = field(default_factory=list)
    fault: str | None = None
    validating: bool = False


_rollout: ContextVar[_Rollout | None] = ContextVar("tim_rollout", default=None)


def install(worker: Any, wanted: Wanted, agent: AgentConfig | None = None) -> None:
    run = require_method(worker, "_run_agent_loop", "sampling_params", "trajectory", "agent_name")
    postprocess = require_method(worker, "_agent_loop_postprocess", "output", "validate")
    # On the base class, to see each part of a rollout that a subclass resumes under new weights.
    generate = require_method(LLMServerClient, "generate", "prompt_ids", "sampling_params")

    @functools.wraps(generate)
    async def traced_generate(client: Any, *args: Any, prompt_ids: Any, sampling_params: Any, **kwargs: Any) -> Any:
        prompt = list(prompt_ids)  # the agent loop may extend its list later
        is_policy = client is worker.llm_client  # and not a teacher's
        if is_policy and wanted.folded_temperature != 1:
            temperature = sampling_params.get("temperature", 1.0) / wanted.folded_temperature
            sampling_params = {**sampling_params, "temperature": temperature}
        output = await generate(client, *args, prompt_ids=prompt_ids, sampling_params=sampling_params, **kwargs)
        if is_policy and (rollout := _rollout.get()):
            extra = output.extra_fields
            call = EngineCall(prompt, list(output.token_ids), extra.get("global_steps"), extra.pop(SETS_FIELD, None))
            try:
                call.keep_routes(output.routed_experts if wanted.layout else None, rollout.calls)
            except TimError as error:
                rollout.fault = str(error)
            rollout.calls.append(call)
        return output

    async def traced_run(sampling_params: Any, trajectory: Any, *, agent_name: str, **kwargs: Any) -> Any:
        token = _rollout.set(_Rollout(agent_name, validating=trajectory["validate"]))
        try:
            return await run(sampling_params, trajectory, agent_name=agent_name, **kwargs)
        finally:
            _rollout.reset(token)

    async def traced_postprocess(output: Any, validate: bool, **kwargs: Any) -> Any:
        if not validate and (rollout := _rollout.get()):
            for segment in output if isinstance(output, list) else [output]:
                ids, differs = [*segment.prompt_ids, *segment.response_ids], False
                if wanted.reencoding:
                    differs = await asyncio.to_thread(reencoding_differs, worker.tokenizer, ids)
                _attach(segment, rollout, wanted, differs)
        return await postprocess(output, validate, **kwargs)

    LLMServerClient.generate = traced_generate
    worker._run_agent_loop = traced_run
    worker._agent_loop_postprocess = traced_postprocess
    if wanted.layout and wanted.layout.dtype == torch.int8:
        _queue_routes_as_int8()
    if agent:
        from tim_adapters.verl.agent import loop as agent_loop

        agent_loop.install(worker, agent)


def fail(reason: str) -> None:
    """End the run once the current rollout reaches the trainer. One in validation never does, so that raises."""
    rollout = _rollout.get()
    if rollout is None or rollout.validating:
        raise TimError(reason)
    rollout.fault = reason


def read_trace(trace: str | None, token_ids: Any) -> Audit | None:
    """The audit of the ids that reached the trainer."""
    if not trace:
        return None
    problem, versions, fault, checksum, differs = json.loads(trace)
    if problem is None and checksum != _checksum(token_ids):
        problem = "whose ids changed between the agent loop and the trainer"
    return Audit(problem, [tuple(part) for part in versions], fault, differs)


def _attach(output: Any, rollout: _Rollout, wanted: Wanted, differs: bool = False) -> None:
    token_ids = [*output.prompt_ids, *output.response_ids]
    mask = [0] * len(output.prompt_ids) + list(output.response_mask)
    result, fault = _audit(output, token_ids, mask, rollout.calls), rollout.fault
    fields = output.extra_fields = dict(output.extra_fields)  # the segments of one session may share theirs
    if wanted.sets:
        fields[SETS_FIELD] = json.dumps(result.sampling_sets(len(token_ids)))
        if any(mask) and not result.sources:
            fault = fault or f"the agent loop {rollout.loop!r} did not use veRL's client, so it has no sampling sets"
    if layout := wanted.layout:
        try:
            given = result.routes() if result.sources else output.routed_experts
            routes = signed(validate_routes(given, layout, mask, f"the agent loop {rollout.loop!r}"), layout)
        except TimError as error:
            # veRL has to be able to batch this trajectory, or the fault would never arrive.
            fault, routes = fault or str(error), torch.full((len(token_ids), len(layout.moe_layers), layout.top_k), -1)
        output.routed_experts = routes.numpy()
    trace = [None if rollout.fault else result.problem, result.versions, fault, _checksum(token_ids), differs]
    fields[TRACE_FIELD] = json.dumps(trace) if rollout.calls or fault else None


def _audit(output: Any, token_ids: list[int], mask: list[int], calls: list[EngineCall]) -> Audit:
    for name in ("response_mask", "response_logprobs"):
        values = getattr(output, name)
        if values is not None and len(values) != len(output.response_ids):
            return Audit(f"which has {len(output.response_ids)} ids and {len(values)} in {name}", [])
    return audit(token_ids, mask, calls) if calls else Audit(None, [])


def _queue_routes_as_int8() -> None:
    """veRL widens routes to int16, which doubles the largest field of a batch."""
    as_dict = require_method(AgentLoopOutput, "as_dict")

    def narrowed(output: Any) -> dict[str, Any]:
        fields = as_dict(output)
        if "routed_experts" in fields:
            fields["routed_experts"] = fields["routed_experts"].to(torch.int8)
        return fields

    AgentLoopOutput.as_dict = narrowed


def _checksum(token_ids: Any) -> int:
    return zlib.crc32(np.asarray(token_ids, dtype="<i8").tobytes())
