"""The part of a live diagnosis that runs beside an engine's model."""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tim_plugin.align.shadow import shadowed
from tim_plugin.doctor.live.sides import ROUTER_BIAS, SCORED_BLOCK, TraceRequest
from tim_plugin.doctor.locate.hooks import SiteHooks, Spot, flat_layout
from tim_plugin.doctor.locate.sites import boundaries, decoder_of
from tim_plugin.doctor.locate.traces import Trace
from tim_plugin.errors import BrokenJobError, TimError, describe
from tim_plugin.hf.routers import in_bfloat16, router_biases
from tim_plugin.hf.settings import Settings, read_settings
from tim_plugin.hf.structure import plain_modules

_RECORDER = "tim_recorder"
_TRACE = "tim_trace"
# Hooks that stay on an engine's model would slow every later rollout.
_STOP_ATTEMPTS = 3
# A context in which the engine scores a prompt `SCORED_BLOCK` tokens at a time.
Blocks = Callable[[], AbstractContextManager[object]]
# Sends a request for `answer` to each of an engine's ranks, and returns their results.
AskRanks = Callable[[object], list[Any]]


class RankInGroup(NamedTuple):
    """A rank's tensor-parallel group, by any number that its members share, and its rank in that."""

    group: int = 0
    rank: int = 0


_ALONE = RankInGroup()


def held_settings(model: nn.Module) -> Settings:
    """Returns what is seen only in the modules."""
    biases = [bias for bias in router_biases(model) if bias.any()]
    if not biases:
        return {}
    return {ROUTER_BIAS: "bfloat16" if all(in_bfloat16(bias).equal(bias) for bias in biases) else "float32"}


def answer(model: nn.Module, request: str, place: RankInGroup = _ALONE, blocks: Blocks | None = nullcontext) -> str:
    """Carry out a request in JSON. The ranks exchange nothing, so that a failure on one cannot keep another waiting.

    Nothing is raised, since that would end the engine: the reply has a `result`, a `refusal` or an `error`.
    """
    try:
        return json.dumps({"result": _result(model, json.loads(request), place, blocks)})
    except TimError as error:
        return json.dumps({"refusal": str(error)})
    except Exception as error:
        return json.dumps({"error": describe(error)})


def _result(model: Any, request: Any, place: RankInGroup, blocks: Blocks | None) -> object:
    if request == "settings":
        return read_settings(model.config) | held_settings(model)
    state = vars(model)
    if recorder := state.pop(_RECORDER, None):
        state[_TRACE] = recorder.stop()
    if request == "stop":
        return {"group": place.group, "norms": _norms(state.get(_TRACE))}
    trace = state.pop(_TRACE, None)
    if "take" in request:
        return _encoded(trace, None if place.rank == 0 else request["take"])
    watch = TraceRequest(**request["watch"])
    if blocks is None:
        require_short(watch)
    state[_RECORDER] = TraceRecorder(model, watch, blocks or nullcontext)
    return None


def require_short(watch: TraceRequest) -> None:
    """This is for an engine that would hold the logits of a whole prompt."""
    if len(watch.ids) > SCORED_BLOCK:
        raise TimError(f"it cannot score a prompt in blocks here, so a row over {SCORED_BLOCK} tokens might not fit")


def _norms(trace: Trace | None) -> dict[str, float]:
    if not trace:
        return {}
    return {key: values.double().abs().nansum().item() for key, values in trace.values.items()}


def _encoded(trace: Trace | None, keys: list[str] | None) -> str | None:
    if trace is None:
        return None
    kept = [key for key in trace.values if keys is None or key in keys]
    part = Trace(trace.positions, {key: trace.values[key] for key in kept}, {key: trace.seen[key] for key in kept})
    return part.encode() if kept else None


class TraceRecorder:
    """Traces one request among those that the engine runs, from now until `stop`."""

    def __init__(self, model: nn.Module, watch: TraceRequest, blocks: Blocks = nullcontext) -> None:
        self._watch = watch
        self._ids = torch.tensor(watch.ids)
        self._trace = Trace(torch.tensor(watch.positions))
        self._positions = torch.zeros(0, dtype=torch.long)
        self._layout = flat_layout(lambda count: self._positions if count == len(self._positions) else None)
        backbone = plain_modules(model)[decoder_of(model)[0]]
        with ExitStack() as stack:
            stack.enter_context(blocks())
            stack.enter_context(SiteHooks(boundaries([model]), self._record, whole=False).attached())
            stack.enter_context(shadowed(backbone, "forward", partial(self._forward, backbone.forward)))
            for module in model.modules():
                if getattr(module, "do_not_compile", None) is False:  # vLLM's compiled code would skip the hooks
                    stack.enter_context(shadowed(module, "do_not_compile", True))
            self._stack = stack.pop_all()

    def stop(self) -> Trace | None:
        """Returns None if the hooks failed."""
        try:
            self._stack.close()
        except Exception:
            return None
        return self._trace

    def _record(self, spot: Spot, values: Tensor) -> None:
        if spot.key.endswith(tuple(self._watch.endings)):
            self._trace.record(self._layout, spot, values)

    def _forward(self, forward: Any, *args: object, **kwargs: object) -> object:
        self._positions = torch.zeros(0, dtype=torch.long)
        with suppress(Exception):  # it would end the engine. This pass is then missing from the trace
            given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
            ids = given.get("input_ids")
            positions = given.get("positions", given.get("position_ids"))
            if isinstance(positions, Tensor) and positions.numel():
                first_axis = positions.reshape(-1, positions.shape[-1])[0].cpu()  # of a multimodal model's three
                self._positions = self._ours(first_axis, ids.flatten().cpu() if isinstance(ids, Tensor) else None)
        return forward(*args, **kwargs)

    def _ours(self, positions: Tensor, ids: Tensor | None) -> Tensor:
        """A batch holds each request's tokens in a run, and then perhaps padding. Others' positions become -1."""
        ours = torch.full_like(positions, -1)
        starts = (positions.diff() != 1).nonzero()[:, 0] + 1
        for run in torch.arange(len(positions)).tensor_split(starts):
            if self._watch.is_idle or self._is_ours(positions[run], None if ids is None else ids[run]):
                ours[run] = positions[run]
                break
        return ours

    def _is_ours(self, positions: Tensor, ids: Tensor | None) -> bool:
        if ids is None or len(ids) < 2 or positions[-1] >= len(self._ids):
            return False
        return self._ids[positions].equal(ids.long())


def read_answers(replies: list[str]) -> list[Any]:
    """Returns each rank's result, or the first error."""
    parsed = list(map(json.loads, replies))
    for rank, reply in enumerate(parsed):
        if "error" in reply:
            raise RuntimeError(f"the engine's rank {rank} answered {reply['error']}")
        if "refusal" in reply:
            raise TimError(reply["refusal"])
    return [reply["result"] for reply in parsed]


def traced(ask: AskRanks, watch: TraceRequest, run: Callable[[], Any]) -> tuple[Any, Trace | None]:
    """Returns what `run` returns, and the trace of the request that it makes. The hooks come off whatever happens."""
    try:
        ask({"watch": asdict(watch)})
        result = run()
    finally:
        ranks = _stop(ask)
    return result, _take(ask, ranks)


def _stop(ask: AskRanks) -> list[Any]:
    for _ in range(_STOP_ATTEMPTS):
        try:
            return ask("stop")
        except Exception as error:
            reason = describe(error)
    raise BrokenJobError(f"the engine has died, or its hooks cannot be removed: {reason}")


def _take(ask: AskRanks, ranks: list[Any]) -> Trace | None:
    """Where a group's ranks hold the same, that is the tensor. Where not, each holds a part of its sum."""
    groups: dict[int, list[int]] = defaultdict(list)
    for index, rank in enumerate(ranks):
        groups[rank["group"]].append(index)
    # The keys that all of a group's ranks have, and whether each is a sum over them.
    is_summed: dict[int, dict[str, bool]] = {}
    for group, members in groups.items():
        norms = [ranks[index]["norms"] for index in members]
        shared = [key for key in norms[0] if all(key in others for others in norms)]
        is_summed[group] = {key: len({others[key] for others in norms}) > 1 for key in shared}
    texts = ask({"take": [key for keys in is_summed.values() for key in keys if keys[key]]})

    whole = None
    for group, members in groups.items():
        parts = [Trace.decode(texts[index]) for index in members if texts[index]]
        if not parts or not is_summed[group]:
            continue
        stage = Trace(parts[0].positions)
        for key, is_sum in is_summed[group].items():
            values = parts[0].values[key]
            if is_sum:
                values = torch.stack([part.values[key] for part in parts]).sum(0, dtype=torch.float32).to(values.dtype)
            stage.values[key] = values
            stage.seen[key] = parts[0].seen[key]
        if whole is None:
            whole = stage
        else:
            whole.join(stage)
    return whole
