"""Patches an agent-loop worker to note what the engine saw, sampled and routed, and to attach that to each trajectory.

Faults travel to the trainer with the trajectory, because veRL's V1 logs an agent loop's exception and trains on.
"""

import asyncio
import json
import zlib
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker

from tim_adapters.patch import Original, install_methods, patch
from tim_adapters.verl import compat
from tim_adapters.verl.fields import SETS_FIELD, TOP_FIELD, TRACE_FIELD
from tim_plugin import TimError
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.passthrough import Audit, audit, reencoding_differs
from tim_plugin.data.routes import RouteLayout, pad_routes, validate_routes
from tim_plugin.data.set_codec import decode_sets, decode_top, encode_sets, encode_top


class Wanted(NamedTuple):
    """`layout` is given when routes are. `folded_temperature` is the one that the engine applies by itself."""

    layout: RouteLayout | None = None
    sets: bool = False
    folded_temperature: float = 1.0
    reencoding: bool = False
    top: bool = False


@dataclass
class _Rollout:
    loop: str
    calls: list[EngineCall] = field(default_factory=list)
    fault: str | None = None
    validating: bool = False


_rollout: ContextVar[_Rollout | None] = ContextVar("tim_rollout", default=None)


class _Tracer:
    def __init__(self, worker: AgentLoopWorker, wanted: Wanted) -> None:
        self.worker, self.wanted = worker, wanted

    @patch(f"{compat.AGENT_WORKER}._run_agent_loop", expects=("sampling_params", "trajectory", "agent_name"))
    async def _run(
        self,
        original: Original,
        sampling_params: object,
        trajectory: dict[str, bool],
        *,
        agent_name: str,
        **row: object,
    ) -> object:
        """Every recipe: starts the record of a rollout."""
        token = _rollout.set(_Rollout(agent_name, validating=trajectory["validate"]))
        try:
            return await original(sampling_params, trajectory, agent_name=agent_name, **row)
        finally:
            _rollout.reset(token)

    @patch(f"{compat.AGENT_WORKER}._agent_loop_postprocess", expects=("output", "validate"))
    async def _postprocess(self, original: Original, output: AgentLoopOutput, validate: bool, **row: object) -> object:
        """Every recipe: checks each trajectory against that record, and attaches the verdict and the routes."""
        if not validate and (rollout := _rollout.get()):
            for segment in output if isinstance(output, list) else [output]:
                ids, differs = [*segment.prompt_ids, *segment.response_ids], False
                if self.wanted.reencoding:
                    differs = await asyncio.to_thread(reencoding_differs, self.worker.tokenizer, ids)
                _attach(segment, rollout, self.wanted, differs)
        result = await original(output, validate, **row)
        # For the older trainers, veRL has just padded the routes and widened them.
        if not validate and self.wanted.layout and getattr(result, "routed_experts", None) is not None:
            result.routed_experts = result.routed_experts.to(self.wanted.layout.dtype)
        return result


@patch(f"{compat.ENGINE_CLIENT}.generate", expects=("prompt_ids", "sampling_params"))
async def _generate(
    tracer: _Tracer,
    original: Original,
    client: object,
    *args: object,
    prompt_ids: list[int],
    sampling_params: dict[str, float],
    **kwargs: object,
) -> object:
    """Every recipe: notes each engine call.

    On the base class, to see each part of a rollout that a subclass resumes under new weights.
    """
    prompt, wanted = list(prompt_ids), tracer.wanted  # the agent loop may extend its list later
    is_policy = client is tracer.worker.llm_client  # and not a teacher's
    if is_policy and wanted.folded_temperature != 1:
        temperature = sampling_params.get("temperature", 1.0) / wanted.folded_temperature
        sampling_params = {**sampling_params, "temperature": temperature}
    output = await original(client, *args, prompt_ids=prompt_ids, sampling_params=sampling_params, **kwargs)
    if is_policy and (rollout := _rollout.get()):
        extra = output.extra_fields
        call = EngineCall(prompt, list(output.token_ids), extra.get("global_steps"))
        sets, top = extra.pop(SETS_FIELD, None), extra.pop(TOP_FIELD, None)
        call.sets, call.top = sets and decode_sets(sets), top and decode_top(top)
        try:
            call.keep_routes(output.routed_experts if wanted.layout else None, rollout.calls)
        except TimError as error:
            rollout.fault = str(error)
        rollout.calls.append(call)
    return output


@patch(f"{compat.AGENT_OUTPUT}.as_dict", expects=())
def _narrow_routes(dtype: torch.dtype, original: Original, output: AgentLoopOutput) -> dict[str, torch.Tensor]:
    """`routing_replay`: queues one-byte ids up to 256 experts. veRL's int16 doubles the largest field of a batch."""
    fields = original(output)
    if "routed_experts" in fields:
        fields["routed_experts"] = fields["routed_experts"].to(dtype)
    return fields


def install(worker: object, wanted: Wanted) -> None:
    install_methods(tracer := _Tracer(worker, wanted), on=worker)
    _generate.install(tracer)
    if wanted.layout and wanted.layout.dtype.itemsize == 1:
        _narrow_routes.install(wanted.layout.dtype)


def fail(reason: str) -> None:
    """End the run once the current rollout reaches the trainer. One in validation never does, so that raises."""
    rollout = _rollout.get()
    if rollout is None or rollout.validating:
        raise TimError(reason)
    rollout.fault = reason


def read_trace(trace: str | None, token_ids: list[int] | torch.Tensor) -> Audit | None:
    """The audit of the ids that reached the trainer."""
    if not trace:
        return None
    problem, versions, fault, checksum, differs = json.loads(trace)
    if problem is None and checksum != _checksum(token_ids):
        problem = "whose ids changed between the agent loop and the trainer"
    return Audit(problem, [tuple(part) for part in versions], fault, differs)


def _attach(output: AgentLoopOutput, rollout: _Rollout, wanted: Wanted, differs: bool = False) -> None:
    token_ids = [*output.prompt_ids, *output.response_ids]
    mask = [0] * len(output.prompt_ids) + list(output.response_mask)
    result, fault = _audit(output, token_ids, mask, rollout.calls), rollout.fault
    fields = output.extra_fields = dict(output.extra_fields)  # the segments of one session may share theirs
    if wanted.sets or wanted.top:
        if any(mask) and not result.sources:
            what = "sampling sets" if wanted.sets else "top log-probs"
            fault = fault or f"the agent loop {rollout.loop!r} did not use veRL's client, so it has no {what}"
        try:
            _attach_draws(fields, result, len(token_ids), wanted)
        except TimError as error:
            fault = fault or str(error)
            _attach_draws(fields, Audit(None, []), len(token_ids), wanted)  # so that veRL can batch it
    if layout := wanted.layout:
        none = torch.empty(0, len(layout.moe_layers), layout.top_k, dtype=layout.dtype)
        try:
            given = result.routes() if result.sources else output.routed_experts
            if given is None and not any(mask):  # the proxy forced every token, so none is replayed
                given = none
            routes = validate_routes(given, layout, mask, f"the agent loop {rollout.loop!r}")
        except TimError as error:
            # veRL has to be able to batch this trajectory, or the fault would never arrive.
            fault, routes = fault or str(error), pad_routes(none, len(token_ids))
        output.routed_experts = routes.numpy()
    trace = [None if rollout.fault else result.problem, result.versions, fault, _checksum(token_ids), differs]
    fields[TRACE_FIELD] = json.dumps(trace) if rollout.calls or fault else None


def _attach_draws(fields: dict[str, object], result: Audit, length: int, wanted: Wanted) -> None:
    if wanted.sets:
        fields[SETS_FIELD] = encode_sets(result.sampling_sets(length))
    if wanted.top:
        fields[TOP_FIELD] = encode_top(result.top_log_probs(length))


def _audit(output: AgentLoopOutput, token_ids: list[int], mask: list[int], calls: list[EngineCall]) -> Audit:
    for name in ("response_mask", "response_logprobs"):
        values = getattr(output, name)
        if values is not None and len(values) != len(output.response_ids):
            return Audit(f"which has {len(output.response_ids)} ids and {len(values)} in {name}", [])
    return audit(token_ids, mask, calls) if calls else Audit(None, [])


def _checksum(token_ids: list[int] | torch.Tensor) -> int:
    return zlib.crc32(np.asarray(token_ids, dtype="<i8").tobytes())
