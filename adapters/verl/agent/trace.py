"""Patches an agent-loop worker to note what the engine saw, sampled and routed, and to attach that to each trajectory.

Faults travel to the trainer with the trajectory, because veRL's V1 logs an agent loop's exception and trains on.
"""

import asyncio
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker

from tim_adapters.patch import Original, install_methods, patch
from tim_adapters.verl import compat
from tim_adapters.verl.agent.images import ImageTracer
from tim_adapters.verl.fields import SETS_FIELD, TOP_FIELD, TRACE_FIELD
from tim_plugin import TimError
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.image_check import checksum
from tim_plugin.data.passthrough import Audit, audit, reencoding_differs
from tim_plugin.data.routes import RouteLayout, unrouted, validate_routes
from tim_plugin.data.set_codec import decode_sets, decode_top, encode_sets, encode_top
from tim_plugin.errors import describe


class Wanted(NamedTuple):
    """`layout` is given when routes are.

    Attributes:
        optional: the features that a row goes without if it lacks their records.
        is_lenient: a row that fails the token check is still trained on, and so gets no records.
        fills_log_probs: a row with no log-probs gets NaN, since veRL expects them only because the plugin asks.
        keeps_images: the latest rollouts' images are held for a capture.
    """

    layout: RouteLayout | None = None
    sets: bool = False
    checks_tokens: bool = False
    top: bool = False
    optional: frozenset[str] = frozenset()
    is_lenient: bool = False
    fills_log_probs: bool = False
    keeps_images: bool = False


@dataclass
class _Rollout:
    """`fault` ends the run. `routes_problem` and `error` are what went wrong in noting the `calls`."""

    loop: str
    calls: list[EngineCall] = field(default_factory=list)
    fault: str | None = None
    routes_problem: str | None = None
    error: str | None = None
    validating: bool = False


_rollout: ContextVar[_Rollout | None] = ContextVar("tim_rollout", default=None)


class _Tracer:
    def __init__(self, worker: AgentLoopWorker, wanted: Wanted) -> None:
        self.worker = worker
        self.wanted = wanted
        takes_images = hasattr(getattr(worker, "processor", None), "image_processor")
        self.images = ImageTracer(worker, wanted.keeps_images) if takes_images else None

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
        name = "_".join(str(row[key]) for key in ("uid", "session_id") if key in row)
        try:
            with self.images.following(name) if self.images and not trajectory["validate"] else nullcontext():
                return await original(sampling_params, trajectory, agent_name=agent_name, **row)
        finally:
            _rollout.reset(token)

    @patch(f"{compat.AGENT_WORKER}._agent_loop_postprocess", expects=("output", "validate"))
    async def _postprocess(self, original: Original, output: AgentLoopOutput, validate: bool, **row: object) -> object:
        """Every recipe: checks each trajectory against that record, and attaches the verdict and the routes."""
        if not validate and (rollout := _rollout.get()):
            for segment in output if isinstance(output, list) else [output]:
                try:
                    ids = [*segment.prompt_ids, *segment.response_ids]
                    differs = False
                    if self.wanted.checks_tokens:
                        differs = await asyncio.to_thread(reencoding_differs, self.worker.tokenizer, ids)
                    audited = _attach(segment, rollout, self.wanted, differs)
                    if self.images and not audited.problem:
                        await self.images.check(segment, [call for _, _, call in audited.sources])
                except Exception as error:  # veRL would drop the prompt's whole group
                    _attach(segment, _Rollout(rollout.loop, fault=rollout.fault, error=describe(error)), self.wanted)
        result = await original(output, validate, **row)
        # For the older trainers, veRL has just padded the routes and widened them.
        if not validate and self.wanted.layout and getattr(result, "routed_experts", None) is not None:
            result.routed_experts = result.routed_experts.to(self.wanted.layout.dtype)
        return result


@patch(f"{compat.ENGINE_CLIENT}.generate", expects=("prompt_ids", "sampling_params"))
async def _generate(
    tracer: _Tracer, original: Original, client: object, *args: object, prompt_ids: list[int], **kwargs: Any
) -> object:
    """Every recipe: notes each engine call.

    On the base class, to see each part of a rollout that a subclass resumes under new weights.
    """
    prompt = list(prompt_ids)  # the agent loop may extend its list later
    is_policy = client is tracer.worker.llm_client  # and not a teacher's
    if tracer.images and is_policy:
        images = await tracer.images.sent(prompt, kwargs.get("image_data"))
    else:
        images = None
    output = await original(client, *args, prompt_ids=prompt_ids, **kwargs)
    if is_policy and (rollout := _rollout.get()):
        try:
            _note(rollout, prompt, output, tracer.wanted)
            if tracer.images:
                tracer.images.note_call(rollout.calls[-1], images, output.extra_fields)
        except Exception as error:
            rollout.error = describe(error)
    return output


def _note(rollout: _Rollout, prompt: list[int], output: Any, wanted: Wanted) -> None:
    extra = output.extra_fields
    call = EngineCall(prompt, output.token_ids, extra.get("global_steps"), earlier=rollout.calls)
    if sets := extra.pop(SETS_FIELD, None):
        call.sets = decode_sets(sets)
    if top := extra.pop(TOP_FIELD, None):
        call.top = decode_top(top)
    try:
        call.keep_routes(output.routed_experts if wanted.layout else None, rollout.calls)
    except TimError as error:
        rollout.routes_problem = str(error)
    rollout.calls.append(call)


@patch(f"{compat.AGENT_OUTPUT}.as_dict", expects=())
def _narrow_routes(dtype: torch.dtype, original: Original, output: AgentLoopOutput) -> dict[str, torch.Tensor]:
    """`routing_replay`: queues one-byte ids up to 256 experts. veRL's int16 doubles the largest field of a batch."""
    fields = original(output)
    if "routed_experts" in fields:
        fields["routed_experts"] = fields["routed_experts"].to(dtype)
    return fields


def install(worker: object, wanted: Wanted) -> bool:
    """Returns whether images are followed too."""
    install_methods(tracer := _Tracer(worker, wanted), on=worker)
    _generate.install(tracer)
    if wanted.layout and wanted.layout.dtype.itemsize == 1:
        _narrow_routes.install(wanted.layout.dtype)
    return tracer.images is not None


def fail(reason: str) -> None:
    """End the run once the current rollout reaches the trainer. One in validation never does, so that raises."""
    rollout = _rollout.get()
    if rollout is None or rollout.validating:
        raise TimError(reason)
    rollout.fault = reason


def _attach(output: AgentLoopOutput, rollout: _Rollout, wanted: Wanted, differs: bool = False) -> Audit:
    """Whatever is wrong with a trajectory, it gets every field, since veRL has to be able to batch it."""
    token_ids = [*output.prompt_ids, *output.response_ids]
    mask = [0] * len(output.prompt_ids) + list(output.response_mask)
    fields = output.extra_fields = dict(output.extra_fields)  # the segments of one session may share theirs
    if rollout.error:
        result = Audit(None, [])
    else:
        result = _audit(output, token_ids, mask, rollout.calls)
    # What it lacks: with a fault it cannot be trained on, and with a fallback it is, as veRL alone would.
    faults = [rollout.fault] if rollout.fault else []
    fallbacks: list[str] = []

    @contextmanager
    def records_of(feature: str) -> Iterator[None]:
        try:
            yield
        except TimError as error:
            (fallbacks if feature in wanted.optional else faults).append(str(error))

    has_log_probs = output.response_logprobs is not None and len(output.response_logprobs) == len(output.response_ids)
    is_filled = wanted.fills_log_probs and not has_log_probs
    if is_filled:
        output.response_logprobs = [math.nan] * len(output.response_ids)
        fallbacks.append(f"the agent loop {rollout.loop!r} did not return a log-prob for each id")

    draws = routes = None
    if rollout.error:
        (fallbacks if wanted.is_lenient else faults).append(f"following the engine's calls failed: {rollout.error}")
    elif not (result.problem and wanted.checks_tokens and wanted.is_lenient):
        with records_of("score_centering" if wanted.top else "sampling_replay"):
            if (wanted.sets or wanted.top) and any(mask) and not result.sources:
                what = "sampling sets" if wanted.sets else "top log-probs"
                raise TimError(f"the agent loop {rollout.loop!r} did not use veRL's client, so it has no {what}")
            draws = _draws(result, len(token_ids), wanted)
        if wanted.layout:
            with records_of("routing_replay"):
                given = result.routes() if result.sources else output.routed_experts
                routes = _valid_routes(given, wanted.layout, mask, rollout)
    fields |= draws or _draws(Audit(None, []), len(token_ids), wanted)
    if wanted.layout:
        routes = unrouted(wanted.layout, len(token_ids)) if routes is None else routes
        output.routed_experts = routes.numpy()

    trace = {
        "problem": None if rollout.fault else result.problem,
        "versions": result.versions,
        "fault": next(iter(faults), None),
        "reencoding_differs": differs,
        "fallback": next(iter(fallbacks), None),
        "is_checked": bool(rollout.calls) and not rollout.error,
        "has_log_probs": not is_filled,
        "checksum": checksum(token_ids),
    }
    fields[TRACE_FIELD] = json.dumps(trace) if rollout.calls or faults or fallbacks else None
    return result


def _draws(result: Audit, length: int, wanted: Wanted) -> dict[str, str]:
    fields = {}
    if wanted.sets:
        fields[SETS_FIELD] = encode_sets(result.sampling_sets(length))
    if wanted.top:
        fields[TOP_FIELD] = encode_top(result.top_log_probs(length))
    return fields


def _valid_routes(routes: object, layout: RouteLayout, mask: list[int], rollout: _Rollout) -> torch.Tensor:
    if rollout.routes_problem:
        raise TimError(rollout.routes_problem)
    if routes is None and not any(mask):  # the proxy forced every token, so none is replayed
        routes = unrouted(layout, 0)
    return validate_routes(routes, layout, mask, f"the agent loop {rollout.loop!r}")


def _audit(output: AgentLoopOutput, token_ids: list[int], mask: list[int], calls: list[EngineCall]) -> Audit:
    for name in ("response_mask", "response_logprobs"):
        values = getattr(output, name)
        if values is not None and len(values) != len(output.response_ids):
            return Audit(f"which has {len(output.response_ids)} ids and {len(values)} in {name}", [])
    return audit(token_ids, mask, calls) if calls else Audit(None, [])
